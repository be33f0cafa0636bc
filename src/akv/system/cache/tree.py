"""The radix tree of every history seen. Two requests share an entry exactly when all that came before it is equal."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from akv.system.cache.history import Operation
from akv.system.cache.runs import Ints

ABSENT = -1  # in place of a slot

Key = str | Operation | int  # a salt, an operation, or the first of a run of tokens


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


class Tree:
    def __init__(self, capacity: int) -> None:
        self.root = _new_node(None, "")
        self._node_of_slot = np.empty(capacity, dtype=object)
        self._index_of_slot = np.zeros(capacity, dtype=np.int64)

    def insert(self, node: Node, edges: Iterable[str | Operation | Ints]) -> tuple[Node, int]:
        """Follows the edges down from `node`, adding what is new. Returns the end, and the operations found there.

        The caller locks the end or prunes it. Later splits leave it the end: the upper half is the new node.
        """
        known_operations = 0
        for edge in edges:
            if isinstance(edge, np.ndarray):
                node = self._insert_tokens(node, edge)
            elif edge in node.children:
                node = node.children[edge]
                known_operations += isinstance(edge, Operation)
            else:
                node = _new_node(node, edge)
        return node, known_operations

    def _insert_tokens(self, node: Node, tokens: Ints) -> Node:
        while len(tokens):
            child = node.children.get(int(tokens[0]))
            if child is None:
                return _new_node(node, int(tokens[0]), tokens)
            common = min(len(tokens), len(child.tokens))
            if len(differences := np.flatnonzero(tokens[:common] != child.tokens[:common])):
                common = int(differences[0])
            node = child if common == len(child.tokens) else self._split(child, common)
            tokens = tokens[common:]
        return node

    def ancestor_at(self, end: Node, index: int) -> Node:
        """The deepest node on the path to `end`, which must be locked, that ends at `index`. Splits one if need be."""
        for node in ancestry(end):
            if node.first_index + len(node.tokens) == index:
                return node
            if node.first_index < index:
                return self._split(node, index - node.first_index)
        raise ValueError(f"the path has no index {index}")

    def _split(self, lower: Node, length: int) -> Node:
        upper = _new_node(lower.parent, lower.key, lower.tokens[:length])
        upper.slots[:] = lower.slots[:length]
        self._node_of_slot[upper.slots[upper.slots != ABSENT]] = upper
        lower.tokens, lower.slots = lower.tokens[length:].copy(), lower.slots[length:].copy()
        lower.parent, lower.key, lower.first_index = upper, int(lower.tokens[0]), lower.first_index + length
        upper.children[lower.key] = lower
        prune(lower)  # all that was resident may have been in the upper half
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
            stored[start:stop] = np.where(node.slots[offsets] == ABSENT, slots[start:stop], node.slots[offsets])
            node.slots[offsets] = stored[start:stop]
            self._node_of_slot[stored[start:stop]] = node
            stop = start
        self._index_of_slot[stored] = indices
        return stored

    def forget(self, slots: Ints) -> None:
        nodes = self._node_of_slot[slots].tolist()
        for node, index in zip(nodes, self._index_of_slot[slots].tolist(), strict=True):
            node.slots[index - node.first_index] = ABSENT
        self._node_of_slot[slots] = None
        for node in dict.fromkeys(nodes):
            prune(node)

    def nodes(self) -> Iterator[Node]:
        stack = list(self.root.children.values())
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())


def ancestry(node: Node | None) -> Iterator[Node]:
    while node is not None:
        yield node
        node = node.parent


def is_useful(node: Node) -> bool:
    return bool(node.children or node.locks or (node.slots != ABSENT).any())


def prune(node: Node) -> None:
    """Removes `node` and its ancestors, as far as they lead to nothing."""
    while (parent := node.parent) is not None and not is_useful(node):
        del parent.children[node.key]
        node.parent, node = None, parent


def _new_node(parent: Node | None, key: Key, tokens: Ints | None = None) -> Node:
    tokens = np.empty(0, dtype=np.int64) if tokens is None else tokens.copy()
    first_index = parent.first_index + len(parent.tokens) if parent else 0
    node = Node(parent, key, first_index, tokens, np.full(len(tokens), ABSENT))
    if parent:
        parent.children[key] = node
    return node
