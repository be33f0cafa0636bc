"""`budget` and `auto`: drop the oldest results, and then the oldest turns, until the rest fits."""

from collections.abc import Sequence
from heapq import heappop, heappush

from akv.agent.language._ledger import Ledger
from akv.agent.language._reading import Entry, Kind


class _Fitting:
    """Holds each message back while it must be kept, and then queues it to be dropped.

    A turn here is a reply, the requests and notes that led to it, and its results. Turns are numbered by their reply.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._turn = 0
        self._results: list[Entry] = []
        self._results_answered = 0  # the first so many have had a reply; the others are the turn in progress
        self._results_gone = 0
        self._queue: list[tuple[int, int]] = []  # a heap of turns and ids
        self._reply: list[int] = []
        self._notes: list[int] = []
        self._request: list[int] = []
        self._request_turn = 0

    def see(self, entry: Entry) -> None:
        if entry.kind is Kind.REPLY:
            self._release(self._reply, self._turn)
            self._turn += 1
            self._release(self._notes, self._turn)
            self._results_answered = len(self._results)
            self._reply = [] if entry.pinned else [entry.message_id]
        elif entry.kind is Kind.RESULT:
            self._results.append(entry)
        elif entry.kind is Kind.NOTE:
            self._notes.append(entry.message_id)
        elif entry.kind is Kind.REQUEST:
            if self._request_turn <= self._turn:  # user messages with no reply between them are one request
                self._release(self._request, self._request_turn)
                self._request_turn = self._turn + 1
            self._request.append(entry.message_id)
            if self._results_answered == len(self._results):
                self._release(self._reply, self._turn)

    def _release(self, held: list[int], turn: int) -> None:
        while held:
            heappush(self._queue, (turn, held.pop()))

    def _drop_oldest_result(self) -> bool:
        if self._results_gone == self._results_answered:
            return False
        result = self._results[self._results_gone]
        self._results_gone += 1
        if not result.pinned:
            self._ledger.drop([result.message_id])
        return True

    def _drop_oldest_turn(self) -> bool:
        if not self._queue:
            return False
        turn = self._queue[0][0]
        while self._queue and self._queue[0][0] == turn:
            self._ledger.drop([heappop(self._queue)[1]])
        return True

    def _shrink_to(self, active_tokens: int) -> None:
        while self._ledger.active_tokens > active_tokens and (self._drop_oldest_result() or self._drop_oldest_turn()):
            pass
        self._ledger.close_gaps()


class Budget(_Fitting):
    def __init__(self, ledger: Ledger, tokens: int) -> None:
        super().__init__(ledger)
        self._tokens = tokens

    def before_input(self, tokens: int) -> None:
        """A budget is on what a reply sees, so it decides before replies only."""

    def before_reply(self) -> None:
        self._shrink_to(self._tokens - self._ledger.generation_tokens)


class Auto(_Fitting):
    def __init__(self, ledger: Ledger, entries: Sequence[Entry], window: int, reserve: int, keep: int) -> None:
        super().__init__(ledger)
        self._entries = entries
        self._entries_seen = 0
        self._window = window
        self._prompt_tokens = window - reserve - ledger.generation_tokens
        self._keep = keep

    def see(self, entry: Entry) -> None:
        if entry.message_id == self._entries_seen:
            self._entries_seen += 1
            super().see(entry)

    def before_input(self, tokens: int) -> None:
        self._shrink_to(self._prompt_tokens - tokens)
        if self._ledger.active_tokens + tokens > self._window:
            # A new request may come before the next reply, and free the old one. Looking for it any sooner could
            # revise a decision that has already run, if a request that got no reply is sent again with more messages.
            while self._entries_seen < len(self._entries) and self._entries[self._entries_seen].kind is not Kind.REPLY:
                self.see(self._entries[self._entries_seen])
            self._shrink_to(self._prompt_tokens - tokens)

    def before_reply(self) -> None:
        while len(self._results) - self._results_gone > self._keep and self._drop_oldest_result():
            pass
        self._shrink_to(self._prompt_tokens)

    def admit_reply(self, tokens: int) -> None:
        """The last resort for a reply, already seen, that is longer than the room left for it."""
        self._shrink_to(self._window - tokens)
