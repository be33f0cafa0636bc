"""A recorded run on one vLLM on the CPU, dropping beside trimming. Needs `make vllm-setup`."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import machine
from versus import on_vllm
from versus.servers import Akv, Timing

from akv.agent.language import load_policy, schedule
from akv.lab.policies import trim_text
from akv.lab.traces import read_run
from akv.prompt import Renderer

TARGET = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("trace", type=Path, help="such as tau-bench's gpt-4o-airline.json")
    parser.add_argument("--run", type=int, default=7, help="which run of the trace")
    parser.add_argument("--keep", type=int, default=8, help="how many tool turns keep their results")
    parser.add_argument("--turns", type=int, help="only the first so many, to check the set-up")
    on_vllm.add_arguments(parser)
    parser.add_argument("--json", type=Path, help="also write every turn here")
    return parser.parse_args()


def replay(akv: Akv, arguments: argparse.Namespace) -> dict[str, list[Timing]]:
    """The sides take each turn in turn, so that a change in the machine's speed falls on both."""
    messages, renderer = read_run(arguments.trace, arguments.run).messages, Renderer.load(arguments.model)
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    policy, turns = f"rolling:keep={arguments.keep}", {"rolling": [], "trim": []}
    akv.ask([{"role": "user", "content": "Warm up. " * 100}], 8)
    for number, index in enumerate(replies[: arguments.turns]):
        history, length = messages[:index], renderer.count_reply(messages[index])
        dropped = {each for operation in schedule(load_policy(policy), history) for each in operation.drop_message_ids}
        turns["rolling"].append(akv.ask(history, length, cache_policy=policy, cache_salt="rolling"))
        turns["trim"].append(akv.ask(trim_text(history, dropped), length, cache_salt="trim"))
        told = (
            f"{name} {each[-1].computed_tokens:,} in {each[-1].first_token_s:.2f} s" for name, each in turns.items()
        )
        print(f"turn {number}:", ", ".join(told), file=sys.stderr, flush=True)
    return turns


def main() -> None:
    arguments = parse_arguments()
    with on_vllm.akv(arguments) as (akv, line):
        turns = replay(akv, arguments)
    print(f"{machine.describe()}; {arguments.threads} threads\n{line}\n")
    print(f"| summed over {len(turns['trim'])} turns | rolling | trim | ratio |\n|---|---|---|---|")
    for title, field, spelling in (
        ("prompt tokens computed", "computed_tokens", "{:,}"),
        (f"time to first token (target {TARGET}x)", "first_token_s", "{:.1f} s"),
        ("the whole run", "whole_s", "{:.1f} s"),
    ):
        rolling, trim = (sum(getattr(turn, field) for turn in timings) for timings in turns.values())
        print(f"| {title} | {spelling.format(rolling)} | {spelling.format(trim)} | {trim / rolling:.2f}x |")
    if arguments.json:
        arguments.json.write_text(json.dumps({name: list(map(asdict, timings)) for name, timings in turns.items()}))


if __name__ == "__main__":
    main()
