"""A history of tokens and operations, and what follows from it alone: positions, and who sees whom.

The operations cut the tokens into segments: segment s lies between operation s - 1 and operation s.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from akv.system.cache.runs import Ints, common_length

NEVER = np.iinfo(np.int64).max

Span = tuple[int, int]  # token indices, [start, stop)


@dataclass(frozen=True, slots=True)
class Operation:
    """Runs after `tokens[:index]`: drops the spans, then repositions."""

    index: int
    drop: tuple[Span, ...] = ()
    reposition: bool = False


class View(NamedTuple):
    """The earlier tokens that a segment sees."""

    segment: int
    indices: Ints
    shifts: Ints  # how far each has moved since it was computed


_FIRST_VIEW = View(0, np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64))


class History:
    def __init__(self, tokens: Sequence[int] | Ints, operations: Iterable[Operation] = ()) -> None:
        if len(tokens) == 0:
            raise ValueError("a history needs at least one token")
        self.tokens: Ints = np.asarray(tokens, dtype=np.int64)
        self.operations = tuple(_normalise(operations, len(tokens)))
        self.segment_starts = [0, *(operation.index for operation in self.operations)]
        self.segment_stops = [*self.segment_starts[1:], len(tokens)]

        # The last segment that sees each token, which is also the number of the operation that drops it.
        self.last_segment: Ints = np.full(len(tokens), len(self.operations))
        self._last_reposition: list[int | None] = [None]  # before each segment
        offsets = [0]  # position minus index, in each segment
        dropped_tokens = 0
        for number, operation in enumerate(self.operations):
            for start, stop in operation.drop:
                self.last_segment[start:stop] = number
                dropped_tokens += stop - start
            offsets.append(-dropped_tokens if operation.reposition else offsets[-1])
            self._last_reposition.append(number if operation.reposition else self._last_reposition[-1])

        lengths = np.subtract(self.segment_stops, self.segment_starts)
        self.positions: Ints = np.arange(len(tokens)) + np.repeat(offsets, lengths)  # where each was computed
        self.dropped_at: Ints = np.array([*self.segment_starts[1:], NEVER])[self.last_segment]  # first not to see it
        self.next_position = len(tokens) + offsets[-1]
        self.active_tokens = len(tokens) - dropped_tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def edges(self) -> Iterator[Ints | Operation]:
        """The history as a path in the tree: runs of tokens, and the operations between them."""
        for segment, (start, stop) in enumerate(zip(self.segment_starts, self.segment_stops, strict=True)):
            if segment:
                yield self.operations[segment - 1]
            if start < stop:
                yield self.tokens[start:stop]

    def view(self, segment: int, earlier: View | None = None) -> View:
        """Given an earlier segment's view, it costs only as much as that view and the tokens since."""
        earlier = earlier or _FIRST_VIEW
        since = np.arange(self.segment_starts[earlier.segment], self.segment_starts[segment])
        indices, shifts = np.append(earlier.indices, since), np.append(earlier.shifts, np.zeros_like(since))
        last_segment = self.last_segment[indices]
        number = self._last_reposition[segment]
        if number is not None and number >= earlier.segment:
            survivors = np.flatnonzero((last_segment > number) & (indices < self.operations[number].index))
            shifts[survivors] = np.arange(len(survivors)) - self.positions[indices[survivors]]
        seen = last_segment >= segment
        return View(segment, indices[seen], shifts[seen])

    def operations_before(self, index: int) -> int:
        """How many operations bear on the entries before this index."""
        return bisect_left(self.segment_starts, index, lo=1) - 1

    def shared_stop(self, other: "History") -> int:
        """The first index at which the two do not have the same entry."""
        stop = common_length(self.tokens, other.tokens)
        for pair in zip_longest(self.operations[: self.operations_before(stop)], other.operations):
            if pair[0] != pair[1]:
                return min(stop, *(operation.index for operation in pair if operation))
        return stop

    def moved_since(self, first_operation: int) -> np.ndarray:
        """Which tokens are moved by a reposition, counting only operations from `first_operation` on.

        Holds for the tokens before that operation. A reposition moves the survivors that follow its first gap.
        """
        first_gap = first_moved = NEVER
        first_moved_by_segment = [NEVER]
        for number, operation in enumerate(self.operations):
            if operation.drop:
                first_gap = min(first_gap, operation.drop[0][0])
            if operation.reposition:
                if number >= first_operation:
                    first_moved = min(first_moved, first_gap)
                first_gap = NEVER
            first_moved_by_segment.append(first_moved)
        moved: np.ndarray = np.arange(len(self)) > np.array(first_moved_by_segment)[self.last_segment]
        return moved


def _normalise(operations: Iterable[Operation], length: int) -> Iterator[Operation]:
    """One spelling for each effect, so that equal states meet in the tree."""
    dropped = bytearray(length)
    previous_index, has_gap = 0, False
    for index, group in groupby(operations, key=lambda operation: operation.index):
        if not previous_index <= index <= length:
            raise ValueError(f"the operation at {index} is out of order or past the history")
        previous_index = index
        # With no token between them, only the last reposition counts, and the drops on each side of it are one.
        together = list(group)
        cut = max((number + 1 for number, operation in enumerate(together) if operation.reposition), default=0)
        for part, reposition in ((together[:cut], cut > 0), (together[cut:], False)):
            spans = _drop_afresh(dropped, [span for operation in part for span in operation.drop], index)
            has_gap = has_gap or bool(spans)
            if spans or (reposition and has_gap):
                yield Operation(index, spans, reposition)
            has_gap = has_gap and not reposition


def _drop_afresh(dropped: bytearray, spans: list[Span], index: int) -> tuple[Span, ...]:
    """Marks the spans as dropped, and returns the parts that were not already: sorted, with neighbours joined."""
    fresh: list[Span] = []
    for start, stop in sorted(spans):
        if not 0 <= start <= stop <= index:
            raise ValueError(f"the operation at {index} cannot drop tokens {start} to {stop}")
        while (start := dropped.find(0, start, stop)) >= 0:
            end = dropped.find(1, start, stop)
            end = stop if end < 0 else end
            dropped[start:end] = b"\1" * (end - start)
            fresh.append((fresh.pop()[0] if fresh and fresh[-1][1] == start else start, end))
    return tuple(fresh)
