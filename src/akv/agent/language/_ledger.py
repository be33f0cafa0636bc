"""The cache as a policy imagines it while it walks through a history."""

from collections.abc import Iterable, Sequence

from akv.agent._history import CacheOperation


class Ledger:
    """Drops and repositions take place after the latest message added."""

    def __init__(self, message_tokens: Sequence[int], generation_tokens: int) -> None:
        self.message_tokens = message_tokens
        self.generation_tokens = generation_tokens
        self.active_tokens = 0
        self.next_position = 0
        self.has_gap = False
        self.operations: list[CacheOperation] = []
        self._message_count = 0
        self._hidden: set[int] = set()
        self._drops_here: list[int] = []
        self._repositions_here = False

    def add_message(self) -> None:
        self.close_boundary()
        tokens = self.message_tokens[self._message_count]
        self.active_tokens += tokens
        self.next_position += tokens
        self._message_count += 1

    def drop(self, message_ids: Iterable[int]) -> None:
        for message_id in message_ids:
            if message_id not in self._hidden:
                self._hidden.add(message_id)
                self._drops_here.append(message_id)
                self.active_tokens -= self.message_tokens[message_id]
                self.has_gap = True

    def reposition(self) -> None:
        self._repositions_here = True
        self.next_position = self.active_tokens
        self.has_gap = False

    def close_gaps(self) -> None:
        if self.has_gap:
            self.reposition()

    def close_boundary(self) -> None:
        if self._drops_here or self._repositions_here:
            operation = CacheOperation(self._message_count - 1, tuple(self._drops_here), self._repositions_here)
            self.operations.append(operation)
            self._drops_here, self._repositions_here = [], False
