"""Reads recorded agent runs, in any of the formats that agents save, into plain OpenAI chat messages."""

from akv.lab.traces.reading import read_run, read_runs
from akv.lab.traces.run import Run

__all__ = ["Run", "read_run", "read_runs"]
