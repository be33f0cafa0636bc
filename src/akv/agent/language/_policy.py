"""A policy that was read from a string or a file, and the ways to apply it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from akv.agent._context import ChatMessageTokenLayout, ChatTokenCounter, PolicyContext, PolicyRequest
from akv.agent._history import CacheOperation, CacheOperationHistory
from akv.agent._json import JsonDict
from akv.agent._policy import CachePolicy, wire_fields
from akv.agent.language._settings import Settings, reserve_in
from akv.agent.language._strings import write_string
from akv.agent.language._walk import check_needs, walk


@dataclass(frozen=True, slots=True, repr=False)
class Policy:
    """Made by `parse_policy` or `load_policy`. It keeps no state, and `str` gives its short string."""

    _settings: Settings
    _counter: ChatTokenCounter | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self._settings.name

    def __str__(self) -> str:
        return write_string(self._settings)

    def __repr__(self) -> str:
        return f"<Policy {self}>"

    def process(
        self,
        payload: Mapping[str, Any],
        *,
        cache_operation_history: CacheOperationHistory | None = None,
        api_style: str | None = None,
    ) -> tuple[JsonDict, CacheOperationHistory]:
        """As `CachePolicy.process`, but it may record a decision at any boundary that is new since the history."""
        check_usable_on_client(self)
        past = cache_operation_history or CacheOperationHistory()
        request, history = CachePolicy().process(payload, cache_operation_history=past, api_style=api_style)
        if history.message_count == past.message_count:
            return request, history
        operations = walk(self._settings, request["messages"], past, _layout(self, request, api_style))
        for key in wire_fields(past.operations):  # to be written again, in their order
            del request[key]
        return request | wire_fields(operations), replace(history, operations=operations)


def schedule(
    policy: Policy,
    messages: Sequence[Mapping[str, Any]],
    *,
    layout: Callable[[], ChatMessageTokenLayout] | None = None,
    window: int | None = None,
    room_for_replies: bool = False,
) -> tuple[CacheOperation, ...]:
    """What `process`, called before each assistant message and at the end, would have recorded.

    `layout` is called only by a policy that counts tokens. Its `generation_tokens` is taken for every reply, so it
    must not change as the history grows. `auto` takes the smaller of `window` and its own. With `room_for_replies`,
    it also revises the decision before an assistant message that would otherwise pass the window.
    """
    return walk(policy._settings, messages, CacheOperationHistory(), layout, window, room_for_replies)


def scheduled_fields(policy: Policy, payload: Mapping[str, Any]) -> JsonDict:
    """The `drop_message` and `reposition` of a chat request, counted with the policy's own counter."""
    return wire_fields(schedule(policy, payload["messages"], layout=_layout(policy, payload, None)))


def completed(policy: Policy, load_counter: Callable[[], ChatTokenCounter], window: int) -> Policy:
    """The policy with what a server would supply: a counter if it lacks one, and the smaller of the two windows."""
    settings, counter = policy._settings, policy._counter
    if settings.name == "auto":
        window = min(window, settings.window or window)
        settings = replace(settings, window=window, reserve=reserve_in(settings, window))
    return Policy(settings, load_counter() if counter is None and settings.counts_tokens else counter)


def with_user_results(policy: Policy, request_marker: str | None) -> Policy:
    """The policy with `results=user`, unless it says so already or reads no results."""
    if policy.name == "full" or policy._settings.results == "user":
        return policy
    return replace(policy, _settings=replace(policy._settings, results="user", request_marker=request_marker or ""))


def own_layout(policy: Policy, payload: Mapping[str, Any]) -> Callable[[], ChatMessageTokenLayout] | None:
    """For `schedule`, if the policy names a tokenizer or was given a counter."""
    return _layout(policy, payload, None)


def check_usable_on_client(policy: Policy) -> None:
    check_needs(policy._settings, has_counter=policy._counter is not None)


def _layout(
    policy: Policy, payload: Mapping[str, Any], api_style: str | None
) -> Callable[[], ChatMessageTokenLayout] | None:
    if policy._counter is None:
        return None
    template_arguments = payload.get("chat_template_kwargs")
    request = PolicyRequest(
        messages=payload["messages"],
        tools=payload.get("tools") or (),
        enable_thinking=template_arguments.get("enable_thinking") if isinstance(template_arguments, Mapping) else None,
        reasoning_effort=payload.get("reasoning_effort"),
        api_style=api_style,
        chat_template_kwargs=template_arguments,
    )
    return partial(_steady_layout, request, policy._counter)


def _steady_layout(request: PolicyRequest, counter: ChatTokenCounter) -> ChatMessageTokenLayout:
    """Some templates open a reply after a user message and not after a result. The first request's opening is used
    throughout, or past decisions would change with the last message."""
    layout, messages = PolicyContext(request).layout(counter), request.messages
    first_reply = next((n for n in range(1, len(messages)) if messages[n].get("role") == "assistant"), None)
    if first_reply is None:
        return layout
    first = PolicyContext(replace(request, messages=messages[:first_reply])).layout(counter)
    return replace(layout, generation_tokens=first.generation_tokens)
