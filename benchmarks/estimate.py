"""The CPU time of `akv estimate` on many runs, beside that of its tokenizer alone on the same text.

    python benchmarks/estimate.py TRACES --model HuggingFaceTB/SmolLM3-3B

The runs of TRACES are repeated with a mark in every message, so that no message is tokenised for two of them.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from akv.lab.estimate import load_renderer
from akv.lab.traces import read_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    recorded = read_runs(arguments.traces, lambda note: None)
    with tempfile.TemporaryDirectory() as folder:
        log, page = Path(folder, "runs.jsonl"), Path(folder, "page.html")
        with log.open("w") as file:
            for number, run in enumerate(islice(cycle(recorded), arguments.runs)):
                messages = [each | {"content": f"{each['content']} #{number}"} for each in run.messages]
                print(json.dumps({"messages": messages, "tools": run.tools}), file=file)
        start_s = time.monotonic()
        command = [sys.executable, "-m", "akv", "estimate", log, "--model", arguments.model, "--html", page]
        subprocess.run(command, check=True)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"\n{used.ru_utime + used.ru_stime:.1f} s of CPU in {time.monotonic() - start_s:.1f} s")
        print(f"{used.ru_maxrss / 1024:,.0f} MiB at most (on Linux); the page has {page.stat().st_size / 1e6:.1f} MB")

    vocabulary = load_renderer(arguments.model).vocabulary
    start_s = time.process_time()
    for run in recorded:
        vocabulary.encode_each([each["content"] for each in run.messages], offsets=False)
    alone_s = (time.process_time() - start_s) * arguments.runs / len(recorded)
    print(f"the tokenizer alone would take {alone_s:.1f} s of CPU for the messages' content")


if __name__ == "__main__":
    main()
