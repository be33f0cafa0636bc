"""Draws time to first token by turn, from the JSON of a `versus_llama_cpp.py` run with the replay. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path, help="such as docs/first-token.svg")
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_text())
    runs = next((row["details"]["turns"] for row in report["rows"] if "turns" in row["details"]), None)
    if not runs:
        parser.error(f"{arguments.report} has no replay")

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "akv"}  # a small file, the same for the same data
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    longest = max(map(len, runs.values()))
    for (name, turns), marker in zip(runs.items(), "os^vDPX*<>", strict=False):
        label = name if len(turns) == longest else f"{name} (stopped: behind)"
        axes.plot(range(1, len(turns) + 1), [turn["first_token_s"] for turn in turns], marker=marker, ms=4, label=label)
    axes.set(xlabel="turn", ylabel="time to first token, s", ylim=(0, None))
    axes.set_title(f"{Path(report['model']).name} on {report['machine']}", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
