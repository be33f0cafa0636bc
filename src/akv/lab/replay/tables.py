"""A replay's figures, for people."""

from collections.abc import Sequence

from akv.agent import JsonDict
from akv.lab.replay.replay import INTERRUPTED, OVERFLOW, Replay
from akv.lab.terminal import Column, Terminal

_TURNS = (
    Column("turn", 5),
    Column("history", 9),
    Column("active", 9),
    Column("computed", 9),
    Column("output", 7),
    Column("first token", 11),
    Column("whole turn", 10),
)
_RUNS = (
    Column("turns", 7),
    Column("peak", 7),
    Column("computed", 11),
    Column("output", 10),
    Column("time", 11),
    Column("run", is_text=True, folds=True),
)
_PERCENTILES = Column("", 12, is_text=True), Column("P50", 12), Column("P95", 12)
_POLICIES = (
    Column("runs", 9),
    Column("peak", 7),
    Column("computed", 11),
    Column("tokens/s", 8),
    Column("time", 11),
    Column("policy", is_text=True, folds=True),
)
_ENDINGS = {OVERFLOW: "overflowed the window", INTERRUPTED: "interrupted"}


class Tables:
    """A row for each turn if there is one run, and otherwise for each run."""

    def __init__(self, terminal: Terminal, *, by_turn: bool) -> None:
        self._terminal = terminal
        self._by_turn = by_turn

    def open(self, replays: Sequence[Replay]) -> None:
        first, say = replays[0], self._terminal.say
        run, target = first.run, first.setup.target
        if self._by_turn:
            among = f", run {run.number} of 0-{run.runs_in_file - 1}" if run.runs_in_file > 1 else ""
            say(f"{run.file_name} ({run.format}{among}): {len(first.plan)} turns", "bold")
        else:
            turns = sum(len(replay.plan) for replay in replays)
            say(f"{len(replays):,} runs, {first.setup.concurrency} at a time: {turns:,} turns", "bold")
        window = f", {target.window_tokens:,} positions" if target.window_tokens else ""
        say(f"{first.policy.for_run(run).name if self._by_turn else first.policy.name} on {target.model}{window}\n")
        self._terminal.header(_TURNS if self._by_turn else _RUNS)

    def add(self, result: JsonDict, first_new_turn: int, *, is_over: bool) -> None:
        turns, totals = result["turns"], result["totals"]
        if self._by_turn:
            for number, turn in enumerate(turns[first_new_turn:], start=first_new_turn + 1):
                counts = (turn[f"{kind}_tokens"] for kind in ("history", "active", "computed", "output"))
                self._terminal.row(_TURNS, number, *counts, turn["first_token_s"], turn["whole_s"])
                if turn["message_id"] is None:
                    self._terminal.note("a summary")
        elif is_over:
            counts = (totals[f"{kind}_tokens"] for kind in ("peak_active", "computed", "output"))
            done = f"{len(turns)}/{result['trace']['turns']}"
            self._terminal.row(_RUNS, done, *counts, float(totals["whole_s"]), result["name"])
            if error := result["error"]:
                self._terminal.note(_ENDINGS.get(error["code"], error["message"]))

    def close(self, results: Sequence[JsonDict], summary: JsonDict) -> None:
        terminal = self._terminal
        if self._by_turn and results:
            turns, totals = results[0]["turns"], results[0]["totals"]
            sums = totals["computed_tokens"], totals["output_tokens"]
            times = float(totals["first_token_s"]), float(totals["whole_s"])
            terminal.row(_TURNS, "total", "", "", *sums, *times, style="bold")
            terminal.say(
                f"\n{len(turns)} of {results[0]['trace']['turns']} turns. The last prompt had "
                f"{totals['last_history_tokens']:,} tokens, and at most {totals['peak_active_tokens']:,} were active."
            )
        elif results:
            counts = (summary[f"{kind}_tokens"] for kind in ("peak_active", "computed", "output"))
            terminal.row(_RUNS, summary["requests"], *counts, summary["wall_s"], "all, by the clock", style="bold")
            terminal.say(f"\n{summary['finished_runs']:,} of {summary['runs']:,} runs reached their end.")
        if summary["requests"]:
            terminal.say(
                f"Throughput: {summary['output_tokens_per_s']:,.1f} output tokens and "
                f"{summary['requests_per_s']:,.2f} requests a second.\n"
            )
            terminal.header(_PERCENTILES)
            for title, key in ("whole turn", "whole_s"), ("first token", "first_token_s"), ("per token", "per_token_s"):
                terminal.row(_PERCENTILES, title, *map(_milliseconds, summary[key].values()))

    def gap(self) -> None:
        self._terminal.say("")

    def compare(self, summaries: Sequence[JsonDict]) -> None:
        self._terminal.header(_POLICIES)
        for each in summaries:
            rate = f"{each['output_tokens_per_s']:,.1f}" if each["requests"] else None
            counts = f"{each['finished_runs']}/{each['runs']}", each["peak_active_tokens"], each["computed_tokens"]
            self._terminal.row(_POLICIES, *counts, rate, each["wall_s"], each["policy"])
        if any(each["finished_runs"] < each["runs"] for each in summaries):
            self._terminal.say("\nA policy whose runs stopped early did less work, so its figures do not compare.")


def _milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{1000 * seconds:,.1f} ms"
