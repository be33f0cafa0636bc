"""A recorded run under `rolling` and under `trim`, on one server with its prefix cache on."""

import argparse
import json
import re
import subprocess
import sys

import machine

AKV = [sys.executable, "-m", "akv"]
FIGURES = {"computed_tokens": "tokens computed", "first_token_s": "time to first token, s", "whole_s": "whole run, s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="such as tau-bench's gpt-4o-airline.json")
    parser.add_argument("--run", default="0")
    parser.add_argument("--keep", default="8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    with subprocess.Popen([*AKV, "serve", arguments.model, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            line = server.stdout.readline()
            if not (url := re.search(r"http://\S+", line)):
                sys.exit("The server did not start.")
            print(f"{machine.describe()}\n{line}", flush=True)
            replay = [*AKV, "replay", arguments.trace, "--run", arguments.run, "--url", url.group(), "--json"]
            rolling, trim = (
                json.loads(subprocess.check_output([*replay, "--policy", f"{policy}:keep={arguments.keep}"]))
                for policy in ("rolling", "trim")
            )
        finally:
            server.terminate()

    print(f"{len(rolling['turns'])} turns, to a history of {rolling['totals']['last_history_tokens']:,} tokens")
    print(f"{'':24}{rolling['policy']:>16}{trim['policy']:>16}{'ratio':>8}")
    for key, name in FIGURES.items():
        ours, theirs = rolling["totals"][key], trim["totals"][key]
        print(f"{name:24}{round(ours, 1):16,}{round(theirs, 1):16,}{theirs / ours:7.2f}x")


if __name__ == "__main__":
    main()
