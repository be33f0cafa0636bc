"""The cache's one entry point: admits requests, lends them slots, and decides what is evicted.

A request's life is `open`, then `take` and `settle` for each step, then `close`.
"""

import numpy as np

from akv.system.cache.history import NEVER, History
from akv.system.cache.lease import Lease, Rows
from akv.system.cache.plan import Plan
from akv.system.cache.pool import PAGE_SLOTS, Pool
from akv.system.cache.runs import Ints, slots_of, to_extents
from akv.system.cache.tree import ABSENT, Node, Tree, ancestry, is_useful, prune

# The next request may spell this many of a prompt's last tokens differently and still replace its hold: some templates
# open a reply in one way and show it in the history in another.
_LOOSE_END_TOKENS = 16


class Cache:
    def __init__(self, capacity: int, *, drop_aware: bool = True) -> None:
        """Without `drop_aware`, a hold covers a history's dropped entries too, as an ordinary prefix cache would."""
        self.capacity = capacity
        self._drop_aware = drop_aware
        self._pool = Pool(capacity)
        self._tree = Tree(capacity)
        self._leases: list[Lease] = []
        self._holds: dict[Node, Ints] = {}  # near the end of a prompt -> its final active set; oldest first
        # Evicting a few pages at a time leaves room for long extents, where single slots would not.
        self._eviction_slots = min(8 * PAGE_SLOTS, capacity // 16)

    @staticmethod
    def slots_needed(history: History) -> int:
        """The least capacity in which a history can be computed from nothing."""
        return Plan.cold(history).peak_tokens

    def open(self, history: History, salt: str, output_tokens: int) -> Lease | None:
        """Pins what is resident and reserves room for the rest; None if running requests leave too little."""
        end, known_operations = self._tree.insert(self._tree.root, [salt, *history.edges()])
        path = list(ancestry(end))
        found = np.concatenate([node.slots for node in reversed(path)])
        plan = Plan(history, found != ABSENT)
        if plan.peak_tokens > self.capacity:  # what is resident stands in the way of what must be restored
            plan = Plan.cold(history)
        claimed = found[plan.read[history.dropped_at[plan.read] == NEVER]]
        reserved_slots = max(plan.peak_tokens, history.active_tokens + output_tokens) - len(claimed)
        if reserved_slots + self._pool.unclaimed(claimed) > self._unreserved_slots():
            prune(end)
            return None

        end.locks += 1
        self._pool.pin(found[plan.read])
        self._pool.claim(claimed)
        for node in path:
            if node in self._holds:
                self._release_hold(node)
        self._leases.append(Lease(plan, plan.usage(known_operations), end, found, claimed, reserved_slots))
        return self._leases[-1]

    def take(self, lease: Lease, limit_tokens: int) -> list[Rows]:
        """Slots for the lease's next tokens. Empty only if a reply has outgrown its reservation and all spare room."""
        room = lease.charged_slots - (lease.pinned_slots - len(lease.claimed)) + self._unreserved_slots()
        count = min(limit_tokens, lease.pending_tokens, room)
        if count == 0:
            return []
        self._make_room(count)
        return lease.begin(self._pool.allocate(count, after=lease.last_slot()))

    def settle(self, lease: Lease) -> None:
        """The rows taken are now computed: shares them, and unpins the entries that have had their last reader."""
        if lease.in_prefill:
            indices = lease.indices_in_flight()
            lease.slots[indices] = self._share(lease.end, indices, lease.in_flight)
            released = lease.plan.released_between(lease.done, lease.done + len(indices))
            self._pool.unpin(lease.slots[released])
            lease.slots[released] = ABSENT
            lease.pinned_slots -= len(released)
            lease.done += len(indices)
        else:
            lease.reply_slots = np.append(lease.reply_slots, lease.in_flight)
        lease.in_flight = lease.in_flight[:0]

    def close(self, lease: Lease) -> None:
        """Turns the lease's pins into a hold, finished or not. Rows taken and not settled are discarded."""
        self._pool.free(lease.in_flight)
        lease.slots[lease.indices_in_flight()] = ABSENT
        reply = np.array(lease.reply[: len(lease.reply_slots)], dtype=np.int64)
        reply_end, _ = self._tree.insert(lease.end, [reply])
        reply_slots = self._share(reply_end, len(lease.slots) + np.arange(len(reply)), lease.reply_slots)
        active = np.append(lease.slots[lease.slots != ABSENT], reply_slots)

        history = lease.plan.history
        anchor = self._tree.ancestor_at(lease.end, max(history.segment_starts[-1], len(history) - _LOOSE_END_TOKENS, 1))
        anchor.locks += 1
        if anchor in self._holds:
            self._release_hold(anchor)
        held = active if self._drop_aware else np.concatenate([node.slots for node in ancestry(reply_end)])
        held = held[held != ABSENT]
        self._holds[anchor] = to_extents(held, np.zeros_like(held))
        self._pool.holds[held] += 1
        self._pool.unpin(active)
        self._pool.unclaim(lease.claimed)
        self._leases.remove(lease)
        lease.end.locks -= 1
        prune(lease.end)
        if len(held) == 0:
            self._release_hold(anchor)

    def _unreserved_slots(self) -> int:
        return self.capacity - self._pool.claimed_slots - sum(lease.charged_slots for lease in self._leases)

    def _share(self, end: Node, indices: Ints, slots: Ints) -> Ints:
        """Puts pinned entries in the tree. Where another request got there first, its entry replaces ours."""
        stored = self._tree.store(end, indices, slots)
        self._pool.free(slots[stored != slots])
        self._pool.pin(stored[stored != slots])
        return stored

    def _make_room(self, count: int) -> None:
        # Unheld entries go first, and holds only whole: once a conversation's dropped entries are gone, recomputing
        # any one of its active entries needs all that it saw, back to the start.
        while (missing := count - self._pool.free_slots) > 0:
            victims = self._pool.least_needed(max(missing, self._eviction_slots))
            if len(victims):
                self._tree.forget(victims)
                self._pool.free(victims)
            else:
                self._release_hold(next(iter(self._holds)))

    def _release_hold(self, anchor: Node) -> None:
        self._pool.holds[slots_of(self._holds.pop(anchor))] -= 1
        anchor.locks -= 1
        prune(anchor)

    def check(self) -> None:
        """Counts everything again from the tree, the leases and the holds, and asserts that the books agree."""

        def count(arrays: list[Ints]) -> Ints:
            slots = np.concatenate([np.empty(0, dtype=np.int64), *arrays])
            return np.bincount(slots[slots != ABSENT], minlength=self.capacity)

        pool, leases, nodes = self._pool, self._leases, list(self._tree.nodes())
        assert not any(len(lease.in_flight) for lease in leases), "a step is under way"
        replies = [lease.reply_slots for lease in leases]
        assert (count([node.slots for node in nodes] + replies) == ~pool.is_free).all(), "a slot is leaked or doubled"
        assert (count([lease.slots for lease in leases] + replies) == pool.pins).all()
        assert (count([lease.claimed for lease in leases]) == pool.claims).all()
        assert (count([slots_of(extents) for extents in self._holds.values()]) == pool.holds).all()
        assert not (pool.pins + pool.holds)[pool.is_free].any(), "an entry in use was evicted"
        assert pool.pins.sum() == sum(lease.pinned_slots for lease in leases)
        assert pool.free_slots == pool.is_free.sum()
        assert pool.claimed_slots == np.count_nonzero(pool.claims)
        assert self._unreserved_slots() >= 0, "more room is promised than there is"
        assert sum(node.locks for node in nodes) == len(leases) + len(self._holds)
        assert all(is_useful(node) for node in nodes), "a node that leads to nothing was kept"
