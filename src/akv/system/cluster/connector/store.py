"""The books of the store in host memory: integers only.

A running request *pins* what it may have to load. A finished one leaves a *hold* on its active entries, until a request
that extends its prompt replaces it. Entries that have neither are evicted first; then the oldest hold is released.

A *handle* is a slot and the number of times that slot has been emptied, so eviction need not visit the tree.

A hybrid's recurrent state fills some slots too, and is lost with any one of them.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from akv.system.cache.runs import Ints
from akv.system.cluster.connector.tree import ABSENT, SegmentNode, SegmentTree
from akv.system.cluster.protocol import Presence, Segment

_REMEMBERED = 4  # times the capacity: evicted tokens are kept in the tree, to say why a request missed


class Store:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.positions = np.zeros(capacity_tokens, dtype=np.int32)  # that each slot's keys were computed at
        self.pinned_tokens = self.active_tokens = self.evicted_tokens = 0
        self.resident_tokens = 0  # slots are first used in order, and emptied only to be filled
        self._emptied: Ints = np.zeros(capacity_tokens, dtype=np.int64)  # zeros take no memory until they are written
        self._pins = np.zeros(capacity_tokens, dtype=np.int32)
        self._uses = np.zeros(capacity_tokens, dtype=np.int32)  # pins and holds
        self._holds: OrderedDict[SegmentNode, Ints] = OrderedDict()  # by the end of the prompt, oldest first
        self._unused: deque[Ints] = deque()  # oldest first; a slot here may have been taken up again since
        self._queued = np.zeros(capacity_tokens, dtype=bool)
        self._tree = SegmentTree()
        self._prune_at_tokens = _REMEMBERED * capacity_tokens

    def slots(self, segment: Segment) -> Ints:
        """One for each token, or ABSENT."""
        handles, _ = self._tree.find(segment)
        slots = np.full(len(segment.tokens), ABSENT)
        slots[: len(handles)] = np.where(self._resident(handles), handles % self.capacity_tokens, ABSENT)
        return slots

    def presence(self, segment: Segment) -> Presence:
        handles, forks = self._tree.find(segment)
        resident = np.zeros(len(handles) + 2, dtype=bool)
        resident[1:-1] = self._resident(handles)
        edges = (resident[1:] != resident[:-1]).nonzero()[0].tolist()
        return Presence(
            tuple(zip(edges[::2], edges[1::2], strict=True)), len(handles), forks, tuple(self.states(segment))
        )

    def states(self, segment: Segment) -> dict[int, Ints]:
        """The slots of each that is resident, by how many of the segment's tokens it has seen, in ascending order."""
        found = self._tree.states(segment)
        return {tokens: handles % self.capacity_tokens for tokens, handles in found if self._resident(handles).all()}

    def unpinned(self, slots: Ints) -> int:
        return int(np.count_nonzero(self._pins[slots] == 0))

    def pin(self, slots: Ints) -> None:
        self.pinned_tokens += self.unpinned(slots)
        self._pins[slots] += 1
        self._use(slots)

    def unpin(self, slots: Ints) -> None:
        self._pins[slots] -= 1
        self.pinned_tokens -= self.unpinned(slots)
        self._let_go(slots)

    def release_holds(self, segments: Sequence[Segment]) -> None:
        """Those of the requests whose prompts end on the way through these segments."""
        for segment in segments:
            for node in self._tree.passed(segment):
                self._release(node)

    def close(self, segment: Segment) -> None:
        """Notes that an operation followed, so that a history with another one is known to have changed."""
        self._tree.close(segment)

    def add(self, segment: Segment, prompt_tokens: int, seen: Ints, kept_free_tokens: int) -> tuple[Ints, Ints]:
        """Finds slots for the entries that have none, from the first, while `kept_free_tokens` stay unpinned.

        Holds the segment and `seen`, the pinned slots of what stands before it. The segment's first `prompt_tokens` are
        the end of the prompt. Returns the offsets in the segment that the caller must fill, and their slots.
        """
        slots = self.slots(segment)
        # Entries that nobody pins cannot all be spared, if that would break into the room kept for other requests.
        room_tokens = self.capacity_tokens - self.pinned_tokens - kept_free_tokens
        needs_room = (slots == ABSENT) | (self._pins[slots] == 0)
        slots = slots[: np.searchsorted(np.cumsum(needs_room), room_tokens, side="right")]
        found, offsets = slots[slots != ABSENT], np.flatnonzero(slots == ABSENT)
        self._use(found)
        slots[offsets] = fresh = self._allocate(len(offsets))
        self._use(fresh)
        self._use(seen)
        self.positions[fresh] = len(seen) + offsets

        handles = self._handles(slots)
        self._tree.insert(Segment(segment.key, segment.tokens[: len(slots)]), handles)
        stop = min(prompt_tokens, len(slots))
        node = self._tree.insert(Segment(segment.key, segment.tokens[:stop]), handles[:stop])
        self._release(node)
        self._holds[node] = np.concatenate([seen, slots])
        if self._tree.tokens > self._prune_at_tokens:
            self._tree.prune(self._resident)
            self._prune_at_tokens = max(_REMEMBERED * self.capacity_tokens, 2 * self._tree.tokens)
        return offsets, fresh

    def add_state(self, segment: Segment, state_tokens: int, earlier: Ints, kept_free_tokens: int) -> Ints | None:
        """To follow `add`, whose hold gains the state after the segment, and `earlier`, the pinned one it came from.

        Returns the slots that the caller must fill, or None if the state is there already or has no room.
        """
        self._hold_too(earlier)
        taken_tokens = self.pinned_tokens + self.unpinned(next(reversed(self._holds.values()))) + kept_free_tokens
        handles, _ = self._tree.find(segment)
        if (found := self.states(segment).get(len(segment.tokens))) is not None:
            if not np.array_equal(found, earlier):
                self._hold_too(found)
        elif len(handles) == len(segment.tokens) and taken_tokens + state_tokens <= self.capacity_tokens:
            fresh = self._allocate(state_tokens)
            self._hold_too(fresh)
            self._tree.insert(segment, handles).state = self._handles(fresh)
            return fresh
        return None

    def forget(self, slots: Ints) -> None:
        """Their contents are lost. They are reused once nothing pins or holds them."""
        self._emptied[slots] += 1

    def check(self) -> None:
        held = np.bincount(np.concatenate([[], *self._holds.values()]).astype(int), minlength=self.capacity_tokens)
        queued = np.concatenate([[], *self._unused]).astype(int)
        used = slice(self.resident_tokens)
        assert (self._pins >= 0).all()
        assert (self._uses == self._pins + held).all()
        assert self.pinned_tokens == np.count_nonzero(self._pins)
        assert self.active_tokens == np.count_nonzero(self._uses) == np.count_nonzero(self._uses[used])
        assert sorted(queued) == np.flatnonzero(self._queued).tolist()
        assert (self._queued | (self._uses > 0))[used].all()

    def _handles(self, slots: Ints) -> Ints:
        return slots + self._emptied[slots] * self.capacity_tokens

    def _resident(self, handles: Ints) -> NDArray[np.bool_]:
        times, slots = np.divmod(handles, self.capacity_tokens)
        resident: NDArray[np.bool_] = self._emptied[slots] == times
        return resident

    def _use(self, slots: Ints) -> None:
        self.active_tokens += int(np.count_nonzero(self._uses[slots] == 0))
        self._uses[slots] += 1

    def _let_go(self, slots: Ints) -> None:
        self._uses[slots] -= 1
        unused = slots[self._uses[slots] == 0]
        self.active_tokens -= len(unused)
        if len(unused := unused[~self._queued[unused]]):
            self._queued[unused] = True
            self._unused.append(unused[::-1])  # the last tokens first: restoring them needs the earlier ones

    def _hold_too(self, slots: Ints) -> None:
        newest = next(reversed(self._holds))
        self._use(slots)
        self._holds[newest] = np.concatenate([self._holds[newest], slots])

    def _release(self, node: SegmentNode) -> None:
        if node in self._holds:
            self._let_go(self._holds.pop(node))

    def _allocate(self, count: int) -> Ints:
        parts = [np.arange(self.resident_tokens, min(self.resident_tokens + count, self.capacity_tokens))]
        self.resident_tokens += len(parts[0])
        while count := count - len(parts[-1]):
            while not self._unused:
                self._release(next(iter(self._holds)))
            oldest = self._unused.popleft()
            if len(oldest) > count:
                self._unused.appendleft(oldest[count:])
            oldest = oldest[:count]
            self._queued[oldest] = False
            parts.append(oldest[self._uses[oldest] == 0])
            self.forget(parts[-1])
            self.evicted_tokens += len(parts[-1])
        return np.concatenate(parts)
