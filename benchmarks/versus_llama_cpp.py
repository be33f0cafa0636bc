"""AKV beside llama.cpp's server and the machine's own limits. docs/contributing.md has the set-up."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import machine
import torch
import transformers
from versus import accuracy, agents, drafts, engine, int8, overhead, rates, replay, serving
from versus.setup import SETTINGS, Setup
from versus.table import Row, markdown

GROUPS = {
    "drafts": drafts.recorded_replies,
    "misses": drafts.nothing_to_copy,
    "rewrite": drafts.rewriting_a_file,
    "http": serving.through_http,
    "sampling": serving.sampling_a_row,
    "rates": rates.prefill_and_decode,
    "replay": replay.whole_run,
    "agents": agents.eight_at_once,
    "busy": agents.beside_a_busy_core,
    "extents": engine.extents_and_restoration,
    "overhead": overhead.warm_request,
    "int8": int8.against_16_bits,
    "accuracy": accuracy.against_float32,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--llama-server", type=Path, required=True, help="the program, built for this CPU")
    parser.add_argument("--gguf", type=Path, required=True, help="a folder of NAME-F16.gguf, -BF16.gguf and -Q8_0.gguf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its last part is NAME")
    parser.add_argument("--rows", nargs="+", choices=GROUPS, default=list(GROUPS), help="the groups of rows to run")
    parser.add_argument("--trace", type=Path, help="for the replay, such as tau-bench's gpt-4o-airline.json")
    parser.add_argument("--run", type=int, default=0, help="which run of the trace")
    parser.add_argument("--policy", default="rolling:keep=8", help="for the replay")
    ways = ["trimming", "drafting"]
    parser.add_argument("--also", nargs="*", choices=ways, default=ways, help="further sides of the replay")
    parser.add_argument("--coding-runs", type=Path, nargs="+", help="for the drafts: files or folders of recorded runs")
    parser.add_argument("--every", type=int, default=9, help="of their replies, one in so many is timed")
    parser.add_argument("--rewrite-setting", choices=SETTINGS, default="BF16, flash on", help="the peer's")
    parser.add_argument("--rounds", type=int, default=5, help="a figure is the median of this many")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each side")
    parser.add_argument("--settings-from", type=Path, help="an earlier run's JSON: try only the peer's best in it")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size; 0.1 checks the set-up")
    parser.add_argument("--json", type=Path, help="written after each group of rows; plot_first_token.py reads it")
    arguments = parser.parse_args()
    if "replay" in arguments.rows and not arguments.trace:
        parser.error("the replay needs --trace; or leave it out of --rows")
    if "drafts" in arguments.rows and not arguments.coding_runs:
        parser.error("the drafts need --coding-runs; or leave them out of --rows")
    for path in (arguments.llama_server, arguments.gguf, arguments.trace, arguments.settings_from):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    setup = Setup(arguments)
    facts = {"machine": machine.describe(), "model": setup.model, "threads": setup.threads, "peer": setup.peer_version}
    facts |= asdict(setup.limits) | {"rounds": setup.rounds, "scale": arguments.scale}
    print("\n".join(f"{name}: {fact}" for name, fact in facts.items()), end="\n\n", flush=True)

    rows: list[Row] = []
    for name in [name for name in GROUPS if name in arguments.rows]:
        started = time.perf_counter()
        rows += (new := list(GROUPS[name](setup)))
        print(f"{name}, in {time.perf_counter() - started:.0f} s:\n{markdown(new)}\n", file=sys.stderr)
        if arguments.json:
            report = facts | {"peer_speeds": setup.peer_speeds, "rows": [row.to_json() for row in rows]}
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(markdown(rows))


if __name__ == "__main__":
    main()
