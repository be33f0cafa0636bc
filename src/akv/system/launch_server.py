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
    parser.add_argument("--tp-size", type=int, default=1, help="how many GPUs share the model: only 1")
    arguments, others = parser.parse_known_args(argv)
    if arguments.tp_size != 1:
        parser.error("--tp-size must be 1: the engine runs a model on one device")
    return cli.main(["serve", arguments.model_path, *others])


if __name__ == "__main__":
    sys.exit(main())
