"""Which entries have been stored: for each segment's key, a radix tree of the tokens that followed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from akv.system.cache.runs import Ints, common_length
from akv.system.cluster.protocol import Segment

ABSENT = -1
_EMPTY: Ints = np.empty(0, dtype=np.int64)


@dataclass(slots=True, eq=False)
class SegmentNode:
    tokens: Ints
    handles: Ints  # one for each token; the store says which are still good
    children: dict[int, "SegmentNode"] = field(default_factory=dict)
    closed: bool = False  # some history has an operation after the last token
    state: Ints | None = None  # the handles of a hybrid's recurrent state after the last token


class SegmentTree:
    def __init__(self) -> None:
        self._roots: dict[str, SegmentNode] = {}
        self.tokens = 0

    def find(self, segment: Segment) -> tuple[Ints, bool]:
        """Handles for as many of the tokens as are known, and whether any history is known to go on from there."""
        path = list(self._walk(segment))
        if not path:
            return _EMPTY, False
        handles = np.concatenate([node.handles[:length] for node, length in path])
        node, length = path[-1]
        return handles, length < len(node.tokens) or bool(node.children) or node.closed

    def passed(self, segment: Segment) -> list[SegmentNode]:
        """The nodes whose ends the tokens reach."""
        return [node for node, length in self._walk(segment) if length == len(node.tokens)]

    def states(self, segment: Segment) -> Iterator[tuple[int, Ints]]:
        """The handles of each state on the way, and how many of the segment's tokens it has seen."""
        done = 0
        for node in self.passed(segment):
            done += len(node.tokens)
            if node.state is not None:
                yield done, node.state

    def insert(self, segment: Segment, handles: Ints) -> SegmentNode:
        """Returns the node that ends with the last token. It will end there for as long as it lives."""
        parent = self._roots.setdefault(segment.key, SegmentNode(_EMPTY, _EMPTY))
        done = 0
        for node, length in list(self._walk(segment))[1:]:
            if length < len(node.tokens):
                node = _split(parent, node, length)
            node.handles = handles[done : done + length].copy()
            parent, done = node, done + length
        if done == len(segment.tokens):
            return parent
        leaf = parent.children[int(segment.tokens[done])] = SegmentNode(
            segment.tokens[done:].copy(), handles[done:].copy()
        )
        self.tokens += len(leaf.tokens)
        return leaf

    def close(self, segment: Segment) -> None:
        handles, _ = self.find(segment)
        if len(handles) == len(segment.tokens) > 0:
            self.insert(segment, handles).closed = True

    def prune(self, resident: Callable[[Ints], NDArray[np.bool_]]) -> None:
        """Forgets the nodes that lead to nothing resident."""

        def alive(node: SegmentNode) -> bool:
            has_state = node.state is not None and resident(node.state).all()
            return bool(node.children or has_state or resident(node.handles).any())

        nodes = list(self._roots.values())
        for node in nodes:
            nodes += node.children.values()
        self.tokens = 0
        for node in reversed(nodes):
            node.children = {token: child for token, child in node.children.items() if alive(child)}
            self.tokens += sum(len(child.tokens) for child in node.children.values())
        self._roots = {key: root for key, root in self._roots.items() if root.children}

    def _walk(self, segment: Segment) -> Iterator[tuple[SegmentNode, int]]:
        """From the root, each node on the way and how many of its tokens match."""
        node, done, length = self._roots.get(segment.key), 0, 0
        while node is not None:
            yield node, length
            done += length
            if length < len(node.tokens) or done == len(segment.tokens):
                return
            if node := node.children.get(int(segment.tokens[done])):
                length = common_length(node.tokens, segment.tokens[done:])


def _split(parent: SegmentNode, node: SegmentNode, length: int) -> SegmentNode:
    upper = SegmentNode(node.tokens[:length].copy(), node.handles[:length].copy(), {int(node.tokens[length]): node})
    node.tokens, node.handles = node.tokens[length:].copy(), node.handles[length:].copy()
    parent.children[int(upper.tokens[0])] = upper
    return upper
