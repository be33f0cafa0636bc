"""The scheduler's side of the connector, without vLLM or tensors: which plans may run, and what to copy for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from akv.system.cache.runs import NO_INTS, Ints
from akv.system.cluster.connector.store import Store
from akv.system.cluster.connector.tree import ABSENT
from akv.system.cluster.protocol import Handshake, Probe, Report, Segment, SegmentPlan, StoreStats


class StateCopy(NamedTuple):
    tokens: int  # of the request's, that it has seen
    slots: Ints


class Copy(NamedTuple):
    """Entries on their way between a request's part of vLLM's cache and the store."""

    places: Ints  # in the request's tokens, ascending
    slots: Ints  # in the store
    turns: Ints | None = None  # of a load: how far each key must be turned
    state: StateCopy | None = None  # of a hybrid's recurrent layers

    @property
    def all_slots(self) -> Ints:
        return np.concatenate([self.slots, self.state.slots]) if self.state else self.slots


@dataclass(frozen=True, slots=True)
class _Admitted:
    plan: SegmentPlan
    slots: Ints  # pinned, for the start of the prompt
    turns: Ints
    state: Ints  # pinned: a hybrid's, after that start
    reserved_tokens: int  # for the rest of the prompt, and the state after it


class Ledger:
    """A plan that has `arrived` is waiting, admitted or in `failures`, until `finish` is called for it."""

    def __init__(self, handshake: Handshake) -> None:
        self.handshake = handshake
        self.store = Store(handshake.store_tokens)
        self.failures: dict[str, str] = {}  # the reason, by request
        self._waiting: dict[str, SegmentPlan] = {}  # for room in the store, in order
        self._admitted: dict[str, _Admitted] = {}
        self._saving: dict[str, Ints] = {}  # the slots, by request
        self._reserved_tokens = self._loaded_tokens = self._saved_tokens = self._failed_plans = 0

    def report(self, probe: Probe) -> Report:
        store = self.store
        copied = self._loaded_tokens, self._saved_tokens
        stats = StoreStats(
            store.resident_tokens, store.active_tokens, store.evicted_tokens, *copied, self._failed_plans
        )
        return Report(self.handshake, stats, tuple(map(store.presence, probe.segments)))

    def arrive(self, request: str, plan: SegmentPlan, prompt: Sequence[int], salt: str | None) -> None:
        if reason := self._objection(plan, prompt, salt):
            self.fail(request, reason)
        else:
            self._waiting[request] = plan
            self._admit()

    def fail(self, request: str, reason: str) -> None:
        self._waiting.pop(request, None)
        self.failures[request] = reason
        self._failed_plans += 1

    def stored_tokens(self, request: str) -> int | None:
        """How many of the prompt's tokens need not be computed, or None if the plan is not admitted."""
        admitted = self._admitted.get(request)
        return None if admitted is None else len(admitted.slots)

    def load(self, request: str, tokens: int) -> Copy:
        """The last `tokens` of those; vLLM's own cache has the others. It is asked again after a preemption."""
        admitted = self._admitted[request]
        places = np.arange(len(admitted.slots) - tokens, len(admitted.slots))
        self._loaded_tokens += tokens
        state = StateCopy(len(admitted.slots), admitted.state) if len(admitted.state) else None
        return Copy(places, admitted.slots[places], admitted.turns[places], state)

    def awaits_save(self, request: str, tokens: int) -> bool:
        """Whether some of the entries of that load are still on their way to the store."""
        slots = self._admitted[request].slots[-tokens:]
        return any(np.isin(slots, saving).any() for saving in self._saving.values())

    @property
    def is_saving(self) -> bool:
        return bool(self._saving)

    def saved(self, request: str) -> None:
        """The save that `finish` returned has ended, well or not."""
        self._saving.pop(request, None)

    def finish(self, request: str, computed: Sequence[int] = ()) -> Copy | None:
        """`computed` are the tokens, of prompt and reply, whose entries vLLM has, and which its state has seen.

        The save counts as done: it must be made before any load that is asked for later, and in order with other saves.
        """
        self.failures.pop(request, None)
        self._waiting.pop(request, None)
        save = None
        if admitted := self._admitted.pop(request, None):
            self._reserved_tokens -= admitted.reserved_tokens
            try:
                save = self._save(admitted, computed)
            finally:
                self.store.unpin(admitted.slots)
                self.store.unpin(admitted.state)
        if save:
            self._saving[request] = save.all_slots
        self._admit()
        return save

    def clear(self) -> bool:
        """Forgets every entry, unless a plan is using some."""
        if not self._admitted:
            self.store.forget(np.arange(self.store.resident_tokens))
        return not self._admitted

    def _objection(self, plan: SegmentPlan, prompt: Sequence[int], salt: str | None) -> str | None:
        handshake = self.handshake
        if handshake.refusal:
            return handshake.refusal
        if plan.identity != handshake.identity:
            return "it was made for another model"
        if salt != plan.salt:
            return "its cache_salt is not the plan's"
        if len(prompt) != plan.loaded_tokens + len(plan.segments[-1].tokens) or (plan.prompt() != prompt).any():
            return "its prompt is not the plan's"
        if len(prompt) > handshake.room_tokens:
            return f"its {len(prompt)} active tokens do not fit in a store of {handshake.room_tokens}"
        if handshake.checkpoint_tokens and len(plan.segments) > 1 and not plan.loads:
            return "vLLM would clear the recurrent state of a request that has no entries"
        if any(map(plan.gap_in_window, handshake.sliding_windows)):
            return "a gap lies inside a sliding window"
        return None

    def _admit(self) -> None:
        """A waiting plan pins nothing, so the admitted ones never wait for it."""
        while self._waiting:
            request, plan = next(iter(self._waiting.items()))
            found = [self.store.slots(segment) for segment in plan.segments]
            parts = [found[load.segment][load.start : load.stop] for load in plan.loads]
            if missing := sum(np.count_nonzero(part == ABSENT) for part in parts):
                self.fail(request, f"{missing} of its entries are not in the store")
                continue
            own = found[-1]
            own[-1] = ABSENT  # the last token is always computed, for its logits
            reused_tokens = int((own == ABSENT).argmax())
            if (start := self._last_state(plan, reused_tokens)) is None:
                self.fail(request, "the recurrent state before it is not in the store")
                continue
            reused_tokens, state = start
            if plan.new_tokens not in (None, len(own) - reused_tokens):
                self.fail(request, "the store has changed since the turn before, so the server will ask what it has")
                continue
            slots = np.concatenate([*parts, own[:reused_tokens]])
            reserved_tokens = len(own) - reused_tokens + self.handshake.checkpoint_tokens
            taken_tokens = self.store.pinned_tokens + self._reserved_tokens + self.store.unpinned(state)
            if taken_tokens + self.store.unpinned(slots) + reserved_tokens > self.store.capacity_tokens:
                return
            runs = [load.position + np.arange(load.stop - load.start) for load in plan.loads]
            positions = np.concatenate([*runs, plan.loaded_tokens + np.arange(reused_tokens)])
            self.store.pin(slots)
            self.store.pin(state)
            self._reserved_tokens += reserved_tokens
            turns = positions - self.store.positions[slots]
            self._admitted[request] = _Admitted(plan, slots, turns, state, reserved_tokens)
            del self._waiting[request]

    def _last_state(self, plan: SegmentPlan, resident_tokens: int) -> tuple[int, Ints] | None:
        """How many of its own resident tokens a plan can skip, and the slots of any state after those."""
        if not self.handshake.checkpoint_tokens:
            return resident_tokens, NO_INTS
        *earlier, own = plan.segments
        if states := self.store.states(Segment(own.key, own.tokens[:resident_tokens])):
            return states.popitem()
        if not (before := [segment for segment in earlier if len(segment.tokens)]):
            return 0, NO_INTS
        state = self.store.states(before[-1]).get(len(before[-1].tokens))
        return None if state is None else (0, state)

    def _save(self, admitted: _Admitted, computed: Sequence[int]) -> Copy | None:
        plan, first = admitted.plan, admitted.plan.loaded_tokens
        if len(computed) <= first:
            return None
        own = plan.segments[-1]
        segment = Segment(own.key, np.array(computed[first:], dtype=np.int64))
        self.store.release_holds([*plan.segments[:-1], Segment(own.key, own.tokens[: len(segment.tokens)])])
        if len(plan.segments) > 1:
            self.store.close(plan.segments[-2])
        offsets, slots = self.store.add(segment, len(own.tokens), admitted.slots[:first], self._reserved_tokens)
        self._saved_tokens += len(slots)
        state = None
        if state_tokens := self.handshake.checkpoint_tokens:
            fresh = self.store.add_state(segment, state_tokens, admitted.state, self._reserved_tokens)
            state = None if fresh is None else StateCopy(len(computed), fresh)
        return Copy(first + offsets, slots, state=state) if len(slots) or state else None
