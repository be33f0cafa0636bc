"""`python -m akv.system.launch_server`: the original AKV's command line, as another spelling of `akv serve`."""

import argparse
import sys
from collections.abc import Sequence

from akv import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m akv.system.launch_server",
        epilog="Every other flag is one of `akv serve`: --host, --port, --served-model-name, --tool-call-parser, "
        "--reasoning-parser, --disable-drop-aware-eviction and the rest.",
        allow_abbrev=False,
    )
    parser.add_argument("--model-path", "--model", required=True, help="a Hugging Face name or a folder")
    parser.add_argument("--tp-size", type=int, default=1, help="how many GPUs share the model; above 1, on vLLM")
    given = list(sys.argv[1:] if argv is None else argv)
    split = given.index("--") if "--" in given else len(given)
    (arguments, others), vllm_flags = parser.parse_known_args(given[:split]), given[split + 1 :]
    if arguments.tp_size < 1:
        parser.error("--tp-size must be at least 1")
    if arguments.tp_size > 1:
        others, vllm_flags = ["--engine=vllm", *others], [f"--tensor-parallel-size={arguments.tp_size}", *vllm_flags]
    return cli.main(["serve", arguments.model_path, *others, *(["--", *vllm_flags] if vllm_flags else [])])


if __name__ == "__main__":
    sys.exit(main())
