"""Granite, Qwen3's experts and Qwen3.5's hybrid, beside llama.cpp's server. docs/contributing.md has the set-up.

The Qwen models have random weights and SmolLM2's vocabulary. One is Qwen3.5-0.8B's 24 layers, and the other is two of
Qwen3-30B-A3B's 48. They and the GGUF files take 8 GB, and are made on the first run.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import machine
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from versus.race import race
from versus.rates import DEEP_TOKENS, PREFILL_TOKENS, Depth
from versus.setup import SETTINGS, Setup
from versus.table import Row, markdown

_MODEL_FILES = ["*.json", "*.safetensors"]
_CONTENDERS = [*SETTINGS, "BF16, flash off + --cache-type-k bf16 --cache-type-v bf16"]


def granite(_: Path) -> str:
    return "ibm-granite/granite-4.0-350m"


def experts(folder: Path) -> str:
    if not (path := folder / "qwen3-moe").exists():
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        config = AutoConfig.for_model(
            "qwen3_moe",
            vocab_size=len(tokenizer),
            num_hidden_layers=2,
            hidden_size=2048,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
            tie_word_embeddings=True,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
        torch.nn.init.normal_(model.model.embed_tokens.weight)  # or all tokens would go to the same few experts
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)
    return str(path)


def hybrid(folder: Path) -> str:
    if not (path := folder / "qwen3.5").exists():
        subprocess.run([sys.executable, Path(__file__).with_name("random_hybrid.py"), path, "24"], check=True)
    return str(path)


MODELS = {"granite": granite, "experts": experts, "hybrid": hybrid}


def convert(arguments: argparse.Namespace, *flags: str) -> None:
    model, converter = arguments.model, arguments.converter
    for weights in {setting.split(",")[0] for setting in arguments.settings}:
        if not (file := arguments.gguf / f"{Path(model).name}-{weights}.gguf").exists():
            source = model if Path(model).exists() else snapshot_download(model, allow_patterns=_MODEL_FILES)
            command = [sys.executable, converter, source, "--outtype", weights.lower(), "--outfile", file, *flags]
            subprocess.run(command, check=True)


def rates(setup: Setup) -> Iterator[Row]:
    deep_tokens = setup.scaled(DEEP_TOKENS)
    with ExitStack() as stack:
        ours = {"AKV": stack.enter_context(setup.akv())}
        peers = {
            setting: stack.enter_context(setup.peer(setting, context_tokens=deep_tokens + PREFILL_TOKENS + 256))
            for setting in setup.arguments.settings
        }
        for tokens, depth in ((deep_tokens, Depth(setup, setup.words(deep_tokens))), (0, Depth(setup))):
            for server in (ours | peers).values():
                depth.fill(server)
            for kind, speed in (("prefill", depth.prefill), ("decode", depth.decode)):
                work = f"{Path(setup.model).name}, {kind} at depth {tokens:,}"
                result = race(setup, work, speed, ours, peers)
                print(f"{work}: {result.speeds}", file=sys.stderr)
                yield result.row(work, "AKV", target=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", type=Path, required=True, help="the program, built for this CPU")
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--folder", dest="gguf", type=Path, required=True, help="where the models are kept")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--settings", nargs="+", default=_CONTENDERS, help="the peer's, as in 'F16, flash on + FLAGS'")
    parser.add_argument("--rounds", type=int, default=3, help="a figure is the median of this many; 0 only makes files")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each side")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size; 0.1 checks the set-up")
    parser.set_defaults(settings_from=None)
    arguments = parser.parse_args()
    arguments.gguf.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for name in arguments.models:
        arguments.model = MODELS[name](arguments.gguf)
        convert(arguments, *["--no-mtp"] * (name == "hybrid"))
        if arguments.rounds:
            rows += rates(Setup(arguments))
    print(f"{machine.describe()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
