"""The radix tree of every history seen. Two requests share an entry exactly when all that came before it is equal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from akv.system.cache.history import History, Operation
from akv.system.cache.runs import Ints, common_length

# In place of a slot.
ABSENT = -1
EVICTED = -2

# The slots of a checkpoint have indices too, from here up, by which files know them.
FIRST_PART = 1 << 48

Key = str | Operation | int  # a salt, an operation, or the first of a run of tokens

_NOTHING = np.empty(0, dtype=np.int64)
_TOKEN_BYTES = 16
_NODE_BYTES = 700  # with its arrays' headers, its dictionary and its key


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The recurrent state after a node's last token."""

    slots: Ints
    is_fork: bool = False  # made because histories part there


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens, or a salt or an operation, which have none. It outlives its entries if it leads to others."""

    parent: "Node | None" = field(repr=False)
    key: Key
    first_index: int
    tokens: Ints
    slots: Ints
    children: dict[Key, "Node"] = field(default_factory=dict, repr=False)
    locks: int = 0  # running requests and holds that refer to it
    checkpoint: Checkpoint | None = None

    @property
    def stop_index(self) -> int:
        return self.first_index + len(self.tokens)


class Insertion(NamedTuple):
    end: Node
    known_operations: int  # how many of its operations were in the tree
    fork: int | None  # the index at which it left a path that went on differently


class Tree:
    def __init__(self, capacity: int) -> None:
        self.size_bytes = 0  # an estimate
        self.root = Node(None, "", 0, _NOTHING, _NOTHING)
        self.index_of_slot = np.zeros(capacity, dtype=np.int64)
        self._node_of_slot = np.empty(capacity, dtype=object)

    def insert(self, node: Node, edges: Iterable[str | Operation | Ints]) -> Insertion:
        """Follows the edges down from `node`, adding what is new.

        The caller locks the end or prunes it. Later splits leave it the end: the upper half is the new node.
        """
        known_operations, fork, was_split = 0, None, False
        for edge in edges:
            key: Key
            if isinstance(edge, np.ndarray):
                node, tokens, was_split = self._follow(node, edge)
                if not len(tokens):
                    continue
                key = int(tokens[0])
            elif edge in node.children:
                node = node.children[edge]
                known_operations += isinstance(edge, Operation)
                continue
            else:
                key, tokens = edge, _NOTHING
            if node.children or was_split:
                fork = node.stop_index
            node, was_split = self._new_node(node, key, tokens), False
        return Insertion(node, known_operations, fork)

    def _follow(self, node: Node, tokens: Ints) -> tuple[Node, Ints, bool]:
        """As far as the tree has these tokens: the node there, the tokens left, and whether it was split off."""
        while len(tokens) and (child := node.children.get(int(tokens[0]))):
            common = common_length(tokens, child.tokens)
            if common < len(child.tokens):
                return self._split(child, common), tokens[common:], True
            node, tokens = child, tokens[common:]
        return node, tokens, False

    def ancestor_at(self, end: Node, index: int) -> Node:
        """The deepest node on the path to `end`, which must be locked, that ends at `index`. Splits one if need be."""
        for node in ancestry(end):
            if node.stop_index == index:
                return node
            if node.first_index < index:
                return self._split(node, index - node.first_index)
        raise ValueError(f"the path has no index {index}")

    def _split(self, lower: Node, length: int) -> Node:
        assert lower.parent
        upper = self._new_node(lower.parent, lower.key, lower.tokens[:length])
        self.size_bytes -= length * _TOKEN_BYTES
        upper.slots[:] = lower.slots[:length]
        self._node_of_slot[upper.slots[upper.slots >= 0]] = upper
        lower.tokens, lower.slots = lower.tokens[length:].copy(), lower.slots[length:].copy()
        lower.parent, lower.key, lower.first_index = upper, int(lower.tokens[0]), lower.first_index + length
        upper.children[lower.key] = lower
        self.prune(lower)  # all that was resident may have been in the upper half
        return upper

    def store(self, end: Node, indices: Ints, slots: Ints) -> Ints:
        """Records entries on the path to `end`, and returns their slots: the tree's own where it has one already."""
        stored = slots.copy()
        stop = len(indices)
        for node in ancestry(end):
            if stop == 0:
                break
            if node.first_index > indices[stop - 1]:
                continue
            start = int(np.searchsorted(indices, node.first_index))
            offsets = indices[start:stop] - node.first_index
            stored[start:stop] = np.where(node.slots[offsets] < 0, slots[start:stop], node.slots[offsets])
            node.slots[offsets] = stored[start:stop]
            self._node_of_slot[stored[start:stop]] = node
            stop = start
        self.index_of_slot[stored] = indices
        return stored

    def store_checkpoint(self, end: Node, index: int, slots: Ints) -> Checkpoint:
        """Records a state on the path to `end`, unless the tree has it. It comes before the operations there."""
        node = next(node for node in ancestry(self.ancestor_at(end, index)) if len(node.tokens))
        if not node.checkpoint:
            node.checkpoint = Checkpoint(slots)
            self._node_of_slot[slots] = node
            self.index_of_slot[slots] = parts_of(index, len(slots))
        return node.checkpoint

    def with_whole_checkpoints(self, slots: Ints) -> Ints:
        is_part = self.index_of_slot[slots] >= FIRST_PART
        nodes = dict.fromkeys(self._node_of_slot[slots[is_part]].tolist())
        return np.concatenate([slots[~is_part], *(node.checkpoint.slots for node in nodes)])

    def forget(self, slots: Ints) -> None:
        nodes = self._node_of_slot[slots].tolist()
        for node, index in zip(nodes, self.index_of_slot[slots].tolist(), strict=True):
            if index < FIRST_PART:
                node.slots[index - node.first_index] = EVICTED
            else:
                node.checkpoint = None
        self._node_of_slot[slots] = None
        for node in dict.fromkeys(nodes):
            self.prune(node)

    def prune(self, node: Node) -> None:
        """Removes `node` and its ancestors, as far as they lead to nothing."""
        while (parent := node.parent) is not None and not is_useful(node):
            del parent.children[node.key]
            self.size_bytes -= node_bytes(node)
            node.parent, node = None, parent

    def _new_node(self, parent: Node, key: Key, tokens: Ints) -> Node:
        tokens, slots = (tokens.copy(), np.full(len(tokens), ABSENT)) if len(tokens) else (_NOTHING, _NOTHING)
        parent.children[key] = node = Node(parent, key, parent.stop_index, tokens, slots)
        self.size_bytes += node_bytes(node)
        return node

    def nodes(self) -> Iterator[Node]:
        stack = list(self.root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())


def ancestry(node: Node | None) -> Iterator[Node]:
    while node is not None:
        yield node
        node = node.parent


def resident_on_path(end: Node) -> Ints:
    """Slots, in the order of the history."""
    slots: Ints = np.concatenate([node.slots for node in ancestry(end)][::-1])
    return slots[slots >= 0]


def parts_of(index: int, state_slots: int) -> Ints:
    """The indices of the slots of the checkpoint at this index."""
    return FIRST_PART + index * state_slots + np.arange(state_slots)


def checkpoints_among(indices: Ints, state_slots: int) -> Ints:
    """The inverse of `parts_of`, for ascending indices of entries and whole checkpoints."""
    return (indices[indices >= FIRST_PART][::state_slots] - FIRST_PART) // state_slots


def is_useful(node: Node) -> bool:
    return bool(node.children or node.locks or node.checkpoint or (node.slots >= 0).any())


def node_bytes(node: Node) -> int:
    return _NODE_BYTES + len(node.tokens) * _TOKEN_BYTES


def path_bytes(history: History) -> int:
    """What a history takes in a tree of its own."""
    return 2 * len(history.segment_starts) * _NODE_BYTES + len(history) * _TOKEN_BYTES
