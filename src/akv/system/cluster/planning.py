"""From a history and what a replica has of it: the plans to send, and the counters. Integers only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from akv.system.cache import History, Miss, Needs, Usage
from akv.system.cache.runs import Ints
from akv.system.cluster.protocol import Presence, SegmentPlan, Segments, plan_for
from akv.system.contract import UnsupportedError

_UNKNOWN = Presence((), 0, forks=False)
_RECENT_OPERATIONS = 2  # a turn brings one, or a reposition and then a drop
_LOOSE_END_TOKENS = 16  # of a prompt, which the next may spell differently


class Route:
    """The requests that lead from what a replica has to the history's next token."""

    def __init__(
        self, history: History, segments: Segments, probed: Mapping[int, Presence], is_hybrid: bool = False
    ) -> None:
        """`probed` is by a segment's number. One that is left out counts as unknown to the replica."""
        self._history, self._segments = history, segments
        resident, known = np.zeros((2, len(history)), dtype=bool)
        for number, presence in probed.items():
            start = history.segment_starts[number]
            known[start : start + presence.known_tokens] = True
            for first, stop in presence.resident:
                resident[start + first : start + stop] = True
        checkpoints = [history.segment_starts[n] + tokens for n, each in probed.items() for tokens in each.checkpoints]
        needs = Needs(history, resident, checkpoints if is_hybrid else None)
        self._stops = _run_stops(history, needs.compute)
        # A state cannot go back, and is stored only where a plan ends. So one ends where a repeat could start.
        if is_hybrid and (anchor := len(history) - _LOOSE_END_TOKENS) > max(1, needs.compute[0], *self._stops[:-1]):
            self._stops.insert(-1, anchor)
        self.needs_unprobed = any(history.segment_of(stop - 1) not in probed for stop in self._stops)
        last_known = max((n for n, each in probed.items() if each.known_tokens or each.forks), default=0)
        missing = needs.compute[:-1][~resident[needs.compute[:-1]]]
        miss = _miss(missing, known, history.segment_starts[last_known], probed.get(last_known, _UNKNOWN))
        self.usage: Usage = replace(needs.usage(last_known), miss=miss)

    def restorations(self, identity: str) -> Iterator[SegmentPlan]:
        """In order: all that must run before `reply_plan`."""
        return _plans(self._history, self._segments, self._stops[:-1], identity)


def recent_segments(history: History) -> list[int]:
    """All that a warm turn needs to ask about. A probe takes time from the loop that schedules vLLM's every step."""
    first = max(0, history.operation_count - _RECENT_OPERATIONS)
    seen = history.piece_segments[history.piece_last_segments >= first]
    return sorted({*seen.tolist(), *range(first, history.operation_count + 1)})


def reply_plan(history: History, segments: Segments, identity: str, max_tokens: int) -> SegmentPlan:
    """Where an operation follows the last token it draws only one, since the rest see what that leaves."""
    segment = history.segment_of(len(history) - 1)
    max_tokens = max_tokens if segment == history.operation_count else 1
    return plan_for(history, segments, segment, identity, max_tokens)


def check_windows(history: History, segments: Segments, windows: Sequence[int], max_tokens: int) -> None:
    """Raises `UnsupportedError` if vLLM could not compute the history from nothing, whatever is resident today."""
    if not windows or not history.leaves_gaps:
        return
    if max_tokens > 1:  # the first token stands for the reply, which may begin a segment of its own
        history, max_tokens = history.extended([0]), max_tokens - 1
    stops = _run_stops(history, Needs.cold(history).compute)
    for stop, plan in zip(stops, _plans(history, segments, stops, ""), strict=True):
        plan = replace(plan, max_tokens=max_tokens) if stop == len(history) else plan
        if window := next(filter(plan.gap_in_window, windows), None):
            raise UnsupportedError(
                f"A drop leaves a gap inside this model's sliding window of {window} tokens, which the vLLM engine "
                "cannot compute exactly. Add a reposition at the same message as each drop."
            )


def check_recurrence(history: History) -> None:
    """Raises `UnsupportedError` if a hybrid would be left with no entry, which vLLM takes for a new conversation."""
    last_pieces = history.piece_starts.searchsorted(history.segment_starts[1:]) - 1
    if (np.maximum.accumulate(history.piece_last_segments)[last_pieces] <= np.arange(history.operation_count)).any():
        raise UnsupportedError(
            "A drop leaves no token active, and vLLM would then clear this model's recurrent state. Keep a message, "
            "such as the system prompt."
        )


def _plans(history: History, segments: Segments, stops: Sequence[int], identity: str) -> Iterator[SegmentPlan]:
    return (plan_for(history, segments, history.segment_of(stop - 1), identity, 1, stop) for stop in stops)


def _run_stops(history: History, indices: Ints) -> list[int]:
    """Where each run of consecutive indices within one segment ends."""
    ends = (np.diff(indices, append=-1) != 1) | np.isin(indices + 1, history.segment_starts)
    stops: list[int] = (indices[ends] + 1).tolist()
    return stops


def _miss(computed: Ints, known: np.ndarray, last_start: int, last: Presence) -> Miss | None:
    if len(evicted := computed[known[computed]]):
        return Miss("evicted", int(evicted[0]))
    fork = last_start + last.known_tokens
    return Miss("changed", fork) if last.forks and 0 < fork < len(known) else None
