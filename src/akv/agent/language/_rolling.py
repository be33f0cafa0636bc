"""`rolling`: keep the last few turns."""

from collections import deque

from akv.agent.language._ledger import Ledger
from akv.agent.language._reading import Entry, Kind
from akv.agent.language._settings import Settings


class Rolling:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger
        self._kinds = (Kind.RESULT, Kind.REPLY) if settings.drop == "turns" else (Kind.RESULT,)
        self._candidates: deque[tuple[int, int]] = deque()  # the turn that each expires with, and its id
        self._turns = 0
        self._in_turn = False  # the latest reply has a result

    def see(self, entry: Entry) -> None:
        if entry.kind is Kind.REPLY:
            self._in_turn = False
        elif entry.kind is Kind.RESULT and not self._in_turn:
            self._in_turn = True
            self._turns += 1
        if entry.kind in self._kinds and not entry.pinned:
            # A reply counts towards the next turn, which is its own if it gets a result.
            self._candidates.append((self._turns + (entry.kind is Kind.REPLY), entry.message_id))

    def before_input(self, tokens: int) -> None:
        """Rolling decides before replies only."""

    def before_reply(self) -> None:
        ledger, expired_turns = self._ledger, self._turns - self._settings.keep
        while self._candidates and self._candidates[0][0] <= expired_turns:
            ledger.drop([self._candidates.popleft()[1]])
        every, threshold = self._settings.reposition_turns, self._settings.reposition_tokens
        if every is not None and expired_turns % every == 0:
            ledger.close_gaps()
        if threshold is not None and ledger.next_position + ledger.generation_tokens > threshold:
            ledger.close_gaps()
