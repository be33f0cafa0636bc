"""A replay's figures, for people and for programs."""

from dataclasses import asdict

from akv import __version__
from akv.agent import JsonDict
from akv.agent.types import ContextLengthError
from akv.lab.conversation import Totals
from akv.lab.replay import Replay
from akv.lab.terminal import Column, Terminal

# Stored results must open in every later release: add keys freely, and never rename one or change its meaning.
_FORMAT_VERSION = 1

_COLUMNS = (
    Column("turn", 5),
    Column("history", 9),
    Column("active", 9),
    Column("computed", 9),
    Column("output", 7),
    Column("first token", 11),
    Column("whole turn", 10),
)


def to_json(replay: Replay) -> JsonDict:
    run, server = replay.run, replay.conversation.server
    code = "context_length_exceeded" if isinstance(replay.error, ContextLengthError) else "server_error"
    return {
        "format": "akv-replay",
        "format_version": _FORMAT_VERSION,
        "akv_version": __version__,
        "trace": {"file": run.file_name, "format": run.format, "run": run.number, "turns": len(replay.plan)},
        "model": server.model,
        "window_tokens": server.window_tokens,
        "policy": replay.conversation.policy.name,
        "turns": [
            {"message_id": reply.message_id} | asdict(turn)
            for reply, turn in zip(replay.plan, replay.turns, strict=False)
        ],
        "totals": asdict(Totals.of(replay.turns)),
        "error": {"code": code, "message": str(replay.error)} if replay.error else None,
    }


def print_as_it_runs(replay: Replay) -> None:
    run, server, terminal = replay.run, replay.conversation.server, Terminal()
    among = f", run {run.number} of 0-{run.runs_in_file - 1}" if run.runs_in_file > 1 else ""
    terminal.say(f"{run.file_name} ({run.format}{among}): {len(replay.plan)} turns", "bold")
    terminal.say(f"{replay.conversation.policy.name} on {server.model}, {server.window_tokens:,} positions\n")
    terminal.header(_COLUMNS)
    while True:
        with terminal.working(f"turn {len(replay.turns) + 1}"):
            turn = replay.step()
        if turn is None:
            break
        counts = turn.history_tokens, turn.active_tokens, turn.computed_tokens, turn.output_tokens
        terminal.row(_COLUMNS, len(replay.turns), *counts, turn.first_token_s, turn.whole_s)
    totals = Totals.of(replay.turns)
    sums = totals.computed_tokens, totals.output_tokens, totals.first_token_s, totals.whole_s
    terminal.row(_COLUMNS, "total", "", "", *sums, style="bold")
    terminal.say(
        f"\n{len(replay.turns)} of {len(replay.plan)} turns. The last prompt had {totals.last_history_tokens:,} "
        f"tokens, and at most {totals.peak_active_tokens:,} were active."
    )
