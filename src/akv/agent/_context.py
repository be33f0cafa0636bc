"""What the parts of a policy get to look at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from akv.agent._history import CacheOperationHistory, dropped_ids
from akv.agent._json import JsonDict


@dataclass(frozen=True, slots=True)
class PolicyRequest:
    messages: Sequence[JsonDict]
    call_index: int = 0  # turns so far
    tools: Sequence[JsonDict] = ()
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    api_style: str | None = None
    completed_call_message_ids: tuple[int, ...] = ()  # where each turn ends
    message_units: tuple[tuple[int, ...], ...] = ()  # ids grouped: a turn, or one message
    chat_template_kwargs: JsonDict | None = None


@dataclass(frozen=True, slots=True)
class ChatMessageTokenLayout:
    """Where each message ends in the rendered prompt, and how many tokens then open the reply."""

    message_ends: tuple[int, ...]
    generation_tokens: int
    message_token_counts: tuple[int, ...] | None = None  # for templates that do not keep messages in order

    @property
    def prompt_tokens(self) -> int:
        return max(self.message_ends, default=0) + self.generation_tokens


class ChatTokenCounter(Protocol):
    def message_layout(
        self,
        messages: Sequence[JsonDict],
        tools: Sequence[JsonDict],
        *,
        enable_thinking: bool | None,
        reasoning_effort: str | None,
        api_style: str | None,
        chat_template_kwargs: JsonDict | None = None,
    ) -> ChatMessageTokenLayout: ...


@dataclass(frozen=True)
class PolicyContext:
    """The request being decided, and the history as it stood before it."""

    request: PolicyRequest
    cache_operation_history: CacheOperationHistory = field(default_factory=CacheOperationHistory)
    _layouts: list[tuple[ChatTokenCounter, ChatMessageTokenLayout]] = field(
        default_factory=list, init=False, repr=False, compare=False
    )

    @cached_property
    def hidden(self) -> frozenset[int]:
        """The ids of the messages dropped so far."""
        return dropped_ids(self.cache_operation_history)

    @property
    def new_turn(self) -> bool:
        """Whether a turn ended among the messages added since the last decision."""
        ends = self.request.completed_call_message_ids
        return bool(ends) and ends[-1] >= self.cache_operation_history.message_count

    def layout(self, counter: ChatTokenCounter) -> ChatMessageTokenLayout:
        """The request's token layout, counted once however many parts ask."""
        for known, layout in self._layouts:
            if known is counter:
                return layout
        request = self.request
        # Counters that predate this argument keep working as long as it is not set.
        extra = {"chat_template_kwargs": request.chat_template_kwargs} if request.chat_template_kwargs else {}
        layout = counter.message_layout(
            request.messages,
            request.tools,
            enable_thinking=request.enable_thinking,
            reasoning_effort=request.reasoning_effort,
            api_style=request.api_style,
            **extra,
        )
        for counted in layout.message_ends, layout.message_token_counts or layout.message_ends:
            if len(counted) != len(request.messages):
                raise ValueError(f"the counter laid out {len(counted)} messages of {len(request.messages)}")
        self._layouts.append((counter, layout))
        return layout

    def tokens(self, counter: ChatTokenCounter, ids: Iterable[int]) -> int:
        """The tokens that the given messages own."""
        layout = self.layout(counter)
        if counts := layout.message_token_counts:
            return sum(counts[message_id] for message_id in ids)
        ends = layout.message_ends
        return sum(ends[message_id] - (ends[message_id - 1] if message_id else 0) for message_id in ids)
