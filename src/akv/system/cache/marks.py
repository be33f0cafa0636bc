"""Recognising a conversation that has left the tree, by a digest of its beginning."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from akv.system.cache.history import History, Operation
from akv.system.cache.runs import Ints, common_length


class Mark(NamedTuple):
    anchor: int  # an index near the end of a prompt, with no operation after it
    stop: int  # the index after the conversation's last entry
    digest: str  # of the salt and of all the tokens and operations before the anchor


@dataclass(frozen=True, slots=True)
class Ending:
    """What follows a mark's anchor. The next request may spell it differently."""

    operations: Ints  # those at the anchor, flattened
    tokens: Ints

    @classmethod
    def of(cls, history: History, anchor: int, reply: Ints) -> "Ending":
        return cls(_operations_at(history, anchor), np.append(history.tokens[anchor:], reply))

    def shared_stop(self, history: History, anchor: int) -> int:
        """The first index at which a history that matches the mark has other entries."""
        if not np.array_equal(self.operations, _operations_at(history, anchor)):
            return anchor
        next_operation = next(stop for stop in [*history.segment_stops, len(history) + 1] if stop > anchor)
        return anchor + common_length(self.tokens, history.tokens[anchor:next_operation])


def digests(history: History, salt: str, anchors: Iterable[int]) -> Iterator[str]:
    """For ascending anchors, in one pass over the history."""
    tokens, operations = hashlib.sha256(), hashlib.sha256()
    salted = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    done = done_operations = 0
    for anchor in anchors:
        stop = history.operations_before(anchor)
        tokens.update(history.tokens[done:anchor].tobytes())
        if stop > done_operations:
            operations.update(_flatten(history.operations[done_operations:stop]).tobytes())
        done, done_operations = anchor, stop
        yield hashlib.sha256(salted + tokens.digest() + operations.digest()).hexdigest()[:32]


def longest_match(marks: Iterable[Mark], history: History, salt: str, beyond: int) -> Mark | None:
    """Among the marks with an entry at index `beyond` or later."""
    length = len(history)
    candidates = [mark for mark in marks if mark.stop > beyond and mark.anchor <= length]
    anchors = sorted({mark.anchor for mark in candidates})
    digest_at = dict(zip(anchors, digests(history, salt, anchors), strict=True))
    return max((mark for mark in candidates if mark.digest == digest_at[mark.anchor]), default=None)


def _operations_at(history: History, index: int) -> Ints:
    return _flatten(history.operations[history.operations_before(index) : history.operations_before(index + 1)])


def _flatten(operations: Iterable[Operation]) -> Ints:
    numbers: list[int] = []
    for operation in operations:
        numbers += (operation.index, operation.reposition, len(operation.drop))
        for span in operation.drop:
            numbers += span
    return np.array(numbers, dtype=np.int64)
