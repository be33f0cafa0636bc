"""One running request's part of the cache: the slots it has pinned, and how far through its plan it is."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from akv.system.cache.checkpoints import Recurrence
from akv.system.cache.history import View
from akv.system.cache.plan import Plan, Usage
from akv.system.cache.runs import Ints, to_extents
from akv.system.cache.spill import Source
from akv.system.cache.tree import ABSENT, Node


@dataclass(frozen=True, slots=True)
class Rows:
    """Consecutive tokens of one segment, to be computed together. Each attends to the extents up to itself."""

    tokens: Ints
    positions: Ints
    slots: Ints  # where their entries go
    extents: Ints  # [extents, 3] of (first slot, length, shift), oldest first, ending with `slots`


class Lease:
    """Made, advanced and closed by `Cache`, which owns every slot named here."""

    def __init__(
        self, plan: Plan, usage: Usage, salt: str, path: list[Node], found: Ints, source: Source | None, anchor: int
    ) -> None:
        self.plan = plan
        self.usage = usage
        self.salt = salt
        self.end = path[-1]  # of the history, in the tree
        self.anchor = anchor  # the index up to which the next turn is expected to repeat it
        self._path = path
        self.source = source
        self.to_load = plan.read[found[plan.read] < 0]  # indices, to come from the source before anything is computed
        self.claimed = np.empty(0, dtype=np.int64)
        self.reserved_slots = 0  # promised to it, beyond the claimed ones
        self.slots = np.full(len(plan.history), ABSENT)  # by index, for the entries pinned now
        self.slots[plan.read] = np.maximum(found[plan.read], ABSENT)
        self.pinned_slots = len(plan.read) - len(self.to_load)
        self.done = 0  # of plan.compute
        self.is_closed = False
        self.reply: list[int] = []  # generated tokens; all but the latest have entries
        self.reply_slots = np.empty(0, dtype=np.int64)  # the lease's own until it closes
        self.in_flight = np.empty(0, dtype=np.int64)  # allocated, and not yet written
        self.recurrence: Recurrence | None = None  # if the model has recurrent layers
        self._view: View | None = None

    @property
    def is_loading(self) -> bool:
        return bool(len(self.to_load) or (self.recurrence and self.recurrence.to_load))

    @property
    def in_prefill(self) -> bool:
        return self.done < len(self.plan.compute)

    @property
    def pending_tokens(self) -> int:
        """To compute before the next token can be sampled."""
        return len(self.plan.compute) - self.done + len(self.reply) - len(self.reply_slots)

    @property
    def charged_slots(self) -> int:
        return max(self.reserved_slots, self.pinned_slots - len(self.claimed))

    def last_slot(self) -> int | None:
        """The slot of the token before the next to be loaded or computed, if it has one."""
        if len(self.reply_slots):
            return int(self.reply_slots[-1])
        index = self.plan.compute[self.done] if self.in_prefill else len(self.slots)
        index = self.to_load[0] if len(self.to_load) else index
        return int(self.slots[index - 1]) if index and self.slots[index - 1] != ABSENT else None

    def node_past(self, index: int) -> Node:
        """A node on its path from which the index is a short walk up. Splits leave a node's stop as it was."""
        return self._path[bisect_right(self._path, index, key=lambda node: node.stop_index)]

    def indices_to_come(self, stop: int) -> Ints:
        """Those before `stop` that it has yet to load or compute."""
        parts = (self.to_load, self.plan.compute[self.done :])
        return np.concatenate([part[: np.searchsorted(part, stop)] for part in parts])

    def indices_in_flight(self) -> Ints:
        return self.plan.compute[self.done : self.done + len(self.in_flight)]

    def begin(self, slots: Ints) -> list[Rows]:
        """The work that fills newly allocated slots."""
        self.in_flight = slots
        self.pinned_slots += len(slots)
        if not self.in_prefill:
            return [self._reply_rows()]
        self.slots[self.indices_in_flight()] = slots
        return list(self._prefill_rows())

    def _prefill_rows(self) -> Iterator[Rows]:
        history, indices = self.plan.history, self.indices_in_flight()
        while len(indices):
            start = int(indices[0])
            segment = bisect_right(history.segment_starts, start) - 1
            in_run = (indices == start + np.arange(len(indices))) & (indices < history.segment_stops[segment])
            stop = start + int(in_run.sum())
            extents = self._extents(segment, self.slots[history.segment_starts[segment] : stop])
            span = slice(start, stop)
            yield Rows(history.tokens[span], history.positions[span], self.slots[span].copy(), extents)
            indices = indices[stop - start :]

    def _reply_rows(self) -> Rows:
        history = self.plan.history
        own = np.concatenate([self.slots[history.segment_starts[-1] :], self.reply_slots, self.in_flight])
        position = history.next_position + len(self.reply_slots)
        extents = self._extents(len(history.operations), own)
        return Rows(np.array(self.reply[-1:]), np.array([position]), self.in_flight, extents)

    def _extents(self, segment: int, own_slots: Ints) -> Ints:
        if self._view is None or self._view.segment != segment:
            self._view = self.plan.history.view(segment, self._view)
        _, indices, shifts = self._view
        return to_extents(np.append(self.slots[indices], own_slots), np.append(shifts, np.zeros_like(own_slots)))


@dataclass(frozen=True, slots=True)
class Wait:
    """A running request is about to compute entries that another needs too."""

    lease: Lease
    stop: int  # the index after the last of them

    @property
    def tokens_left(self) -> int:
        return 0 if self.lease.is_closed else len(self.lease.indices_to_come(self.stop))
