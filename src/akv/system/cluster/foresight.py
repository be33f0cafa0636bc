"""Spares a turn with no new operation its probe, which would wait for a step of vLLM's like any request.

The store most likely has just what the turn before left there. The plan says what it counts on, and fails otherwise.
"""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from akv.system.cache.runs import Ints, common_length
from akv.system.cluster.protocol import Presence, Segment

PROBE_EVERY_S = 5.0  # all the same, for the store's metrics
WARY_S = 10.0  # after a wrong guess, as when other servers answer the same conversations
_MOST_TURNS = 16_384


class _Remembered(NamedTuple):
    prompt_tokens: int  # in its last segment
    digest: bytes  # of those
    reply: Ints  # as far as it was computed


class Foresight:
    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str, str], _Remembered] = OrderedDict()
        self._probe_at = self._wary_until = 0.0

    def remember(self, conversation: str, last: Segment, reply: Sequence[int]) -> None:
        turn = _Remembered(len(last.tokens), _digest(last.tokens), np.array(reply[:-1], dtype=np.int64))
        self._turns[conversation, last.key] = turn
        if len(self._turns) > _MOST_TURNS:
            self._turns.popitem(last=False)

    def guess(self, conversation: str, last: Segment) -> Presence | None:
        """What a probe would say of a history's last segment, if it goes on from a remembered turn."""
        turn, now = self._turns.pop((conversation, last.key), None), time.monotonic()
        if not turn or now < self._wary_until or _digest(last.tokens[: turn.prompt_tokens]) != turn.digest:
            return None
        if now >= self._probe_at:
            self._probe_at = now + PROBE_EVERY_S
            return None
        repeated_tokens = common_length(turn.reply, last.tokens[turn.prompt_tokens :])
        known_tokens = turn.prompt_tokens + repeated_tokens
        return Presence(((0, known_tokens),), known_tokens, forks=repeated_tokens < len(turn.reply))

    def was_wrong(self) -> None:
        self._wary_until = time.monotonic() + WARY_S


def _digest(tokens: Ints) -> bytes:
    return hashlib.sha256(tokens.tobytes()).digest()
