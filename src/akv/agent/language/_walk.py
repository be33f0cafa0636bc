"""One pass over a history, asking a policy for its decision at each boundary."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import pairwise
from typing import Any

from akv.agent.language.syntax import PolicyError, PolicySettings
from akv.agent.payloads import content_text
from akv.agent.types import CacheOperation, CacheOperationHistory, ChatMessageTokenLayout

# How agents that write their calls as text open the user message with a result, and how smolagents marks a request.
RESULT_IN_TEXT = re.compile(
    r"\s*(observation:|<(returncode|exception|tool_response)>|(exit code: \S+\s)?execution (result|output) of \["
    r"|(call id: \S+\s)?error:\s.*now let's retry:)",
    re.IGNORECASE | re.DOTALL,
)
SMOLAGENTS_REQUEST = "New task:"


class MessageKind(Enum):
    """What a message is to a policy. Histories come from any framework, so none is refused."""

    OPENING = auto()  # anything before the first reply
    REPLY = auto()
    RESULT = auto()
    REQUEST = auto()
    NOTE = auto()  # a late system or developer message


@dataclass(frozen=True, slots=True)
class SeenMessage:
    message_id: int
    kind: MessageKind
    pinned: bool = False  # never dropped


def read_entries(messages: Sequence[Mapping[str, Any]], settings: PolicySettings) -> Iterator[SeenMessage]:
    """An entry depends on its own message and earlier ones only, so it stays the same as the history grows."""
    tool_of_call: dict[str, str] = {}
    replied = awaits_result = False
    for message_id, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            replied = awaits_result = True
            calls = list(_calls(message)) if settings.keep_tools else []
            tool_of_call.update(calls)
            # Message 0 also owns the template's preamble and the tool schemas.
            yield SeenMessage(
                message_id, MessageKind.REPLY, message_id == 0 or any(n in settings.keep_tools for _, n in calls)
            )
        elif not replied:
            yield SeenMessage(message_id, MessageKind.OPENING, pinned=True)
        elif role in ("tool", "function"):
            awaits_result = False
            tool = tool_of_call.get(_string(message.get("tool_call_id"))) or _string(message.get("name"))
            yield SeenMessage(message_id, MessageKind.RESULT, tool in settings.keep_tools)
        elif role == "user":
            is_result = settings.results == "user" and awaits_result and not _has(message, settings.request_marker)
            awaits_result = False
            yield SeenMessage(message_id, MessageKind.RESULT if is_result else MessageKind.REQUEST)
        else:
            yield SeenMessage(message_id, MessageKind.NOTE)


def _calls(message: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each call's id and its tool's name."""
    for call in _mappings(message.get("tool_calls")):
        tool = call.get("function") or call.get("custom")
        yield _string(call.get("id")), _string(tool.get("name")) if isinstance(tool, Mapping) else ""


def _has(message: Mapping[str, Any], marker: str) -> bool:
    return bool(marker) and marker in content_text(message.get("content"))


def _mappings(value: object) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list | tuple) else []


def _string(value: object) -> str:
    return value if isinstance(value, str) else ""


class ImaginedCache:
    """The cache as a policy imagines it on its walk. Drops and repositions take place after the latest message."""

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


class _RollingRule:
    """Keeps the last few turns."""

    def __init__(self, settings: PolicySettings, cache: ImaginedCache) -> None:
        self._settings = settings
        self._cache = cache
        self._kinds = (MessageKind.RESULT, MessageKind.REPLY) if settings.drop == "turns" else (MessageKind.RESULT,)
        self._candidates: deque[tuple[int, int]] = deque()  # the turn that each expires with, and its id
        self._turns = 0
        self._in_turn = False  # the latest reply has a result

    def see(self, entry: SeenMessage) -> None:
        if entry.kind is MessageKind.REPLY:
            self._in_turn = False
        elif entry.kind is MessageKind.RESULT and not self._in_turn:
            self._in_turn = True
            self._turns += 1
        if entry.kind in self._kinds and not entry.pinned:
            # A reply counts towards the next turn, which is its own if it gets a result.
            self._candidates.append((self._turns + (entry.kind is MessageKind.REPLY), entry.message_id))

    def before_input(self, tokens: int) -> None:
        """_RollingRule decides before replies only."""

    def before_reply(self) -> None:
        cache, expired_turns = self._cache, self._turns - (self._settings.keep or 0)
        while self._candidates and self._candidates[0][0] <= expired_turns:
            cache.drop([self._candidates.popleft()[1]])
        every, threshold = self._settings.reposition_turns, self._settings.reposition_tokens
        if every is not None and expired_turns % every == 0:
            cache.close_gaps()
        if threshold is not None and cache.next_position + cache.generation_tokens > threshold:
            cache.close_gaps()


class _FittingRule:
    """Drops the oldest results, and then the oldest turns, until the rest fits.

    Each message is held back while it must be kept, and then queued to be dropped.
    A turn here is a reply, the requests and notes that led to it, and its results. Turns are numbered by their reply.
    """

    def __init__(self, cache: ImaginedCache) -> None:
        self._cache = cache
        self._turn = 0
        self._results: list[SeenMessage] = []
        self._results_answered = 0  # the first so many have had a reply; the others are the turn in progress
        self._results_gone = 0
        self._queue: list[tuple[int, int]] = []  # a heap of turns and ids
        self._reply: list[int] = []
        self._notes: list[int] = []
        self._request: list[int] = []
        self._request_turn = 0

    def see(self, entry: SeenMessage) -> None:
        if entry.kind is MessageKind.REPLY:
            self._release(self._reply, self._turn)
            self._turn += 1
            self._release(self._notes, self._turn)
            self._results_answered = len(self._results)
            self._reply = [] if entry.pinned else [entry.message_id]
        elif entry.kind is MessageKind.RESULT:
            self._results.append(entry)
        elif entry.kind is MessageKind.NOTE:
            self._notes.append(entry.message_id)
        elif entry.kind is MessageKind.REQUEST:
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
            self._cache.drop([result.message_id])
        return True

    def _drop_oldest_turn(self) -> bool:
        if not self._queue:
            return False
        turn = self._queue[0][0]
        while self._queue and self._queue[0][0] == turn:
            self._cache.drop([heappop(self._queue)[1]])
        return True

    def _shrink_to(self, active_tokens: int) -> None:
        while self._cache.active_tokens > active_tokens and (self._drop_oldest_result() or self._drop_oldest_turn()):
            pass
        self._cache.close_gaps()


class _BudgetRule(_FittingRule):
    def __init__(self, cache: ImaginedCache, tokens: int) -> None:
        super().__init__(cache)
        self._tokens = tokens

    def before_input(self, tokens: int) -> None:
        """A budget is on what a reply sees, so it decides before replies only."""

    def before_reply(self) -> None:
        self._shrink_to(self._tokens - self._cache.generation_tokens)


class _AutoRule(_FittingRule):
    def __init__(
        self, cache: ImaginedCache, entries: Sequence[SeenMessage], window: int, reserve: int, keep: int | None
    ) -> None:
        super().__init__(cache)
        self._entries = entries
        self._entries_seen = 0
        self._window = window
        self._prompt_tokens = window - reserve - cache.generation_tokens
        self._keep = keep or len(entries)

    def see(self, entry: SeenMessage) -> None:
        if entry.message_id == self._entries_seen:
            self._entries_seen += 1
            super().see(entry)

    def before_input(self, tokens: int) -> None:
        self._shrink_to(self._prompt_tokens - tokens)
        if self._cache.active_tokens + tokens > self._window:
            # A new request may come before the next reply, and free the old one. Looking for it any sooner could
            # revise a decision that has already run, if a request that got no reply is sent again with more messages.
            while (
                self._entries_seen < len(self._entries)
                and self._entries[self._entries_seen].kind is not MessageKind.REPLY
            ):
                self.see(self._entries[self._entries_seen])
            self._shrink_to(self._prompt_tokens - tokens)

    def before_reply(self) -> None:
        while len(self._results) - self._results_gone > self._keep and self._drop_oldest_result():
            pass
        self._shrink_to(self._prompt_tokens)


def check_needs(settings: PolicySettings, *, has_counter: bool, window: int | None = None) -> None:
    needs = []
    if settings.name == "auto" and settings.window is None and window is None:
        needs.append("the model's window (add window=N)")
    if settings.counts_tokens and not has_counter:
        needs.append("a way to count tokens (add tokenizer=MODEL with load_policy, or pass counter=)")
    if needs:
        raise PolicyError(
            f"on the client, {settings.name} needs {' and '.join(needs)}. "
            "Or send the policy as the request's cache_policy, and the server uses its own"
        )


def walk(
    settings: PolicySettings,
    messages: Sequence[Mapping[str, Any]],
    past: CacheOperationHistory,
    layout: Callable[[], ChatMessageTokenLayout] | None,
    window: int | None = None,
) -> tuple[CacheOperation, ...]:
    """The operations of `past`, which stand whoever decided them, and then the policy's own."""
    check_needs(settings, has_counter=layout is not None, window=window)
    if settings.name == "full" or not messages:
        return past.operations
    cache = _empty_cache(layout()) if layout and settings.counts_tokens else ImaginedCache([0] * len(messages), 0)
    entries = list(read_entries(messages, settings))
    rule = _rule(settings, cache, entries, window)
    recorded = {operation.message_id: operation for operation in past.operations}
    for entry in entries:
        message_id, tokens = entry.message_id, cache.message_tokens[entry.message_id]
        if entry.kind is MessageKind.REPLY:
            if message_id > past.message_count:  # a request was made here, before the reply was known
                rule.before_reply()
            rule.see(entry)
        else:
            rule.see(entry)
            if message_id >= past.message_count:
                rule.before_input(tokens)
        cache.add_message()
        if operation := recorded.get(message_id):
            cache.drop(operation.drop_message_ids)
            if operation.reposition:
                cache.reposition()
    rule.before_reply()
    cache.close_boundary()
    return tuple(cache.operations)


def _empty_cache(layout: ChatMessageTokenLayout) -> ImaginedCache:
    counts = layout.message_token_counts or [end - start for start, end in pairwise((0, *layout.message_ends))]
    return ImaginedCache(counts, layout.generation_tokens)


def _rule(
    settings: PolicySettings, cache: ImaginedCache, entries: Sequence[SeenMessage], server_window: int | None
) -> _RollingRule | _BudgetRule | _AutoRule:
    if settings.name == "rolling":
        return _RollingRule(settings, cache)
    if settings.name == "budget":
        return _BudgetRule(cache, settings.tokens)
    window = min(size for size in (settings.window, server_window) if size is not None)
    return _AutoRule(cache, entries, window, settings.reserve_in(window), settings.keep)
