"""A policy that was read from a string or a file, and the ways to apply it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from akv.agent._policy import CachePolicy
from akv.agent.language._walk import SeenMessage, check_needs, read_entries, walk
from akv.agent.language.syntax import (
    LOADABLE,
    PolicyError,
    PolicySettings,
    checked_settings,
    names_a_file,
    read_file,
    read_options,
    read_string,
    split_string,
    write_string,
)
from akv.agent.payloads import JsonDict
from akv.agent.types import (
    CacheOperation,
    CacheOperationHistory,
    ChatMessageTokenLayout,
    ChatTokenCounter,
    PolicyContext,
    PolicyRequest,
    wire_fields,
)


@dataclass(frozen=True, slots=True, repr=False)
class Policy:
    """Made by `parse_policy` or `load_policy`. It keeps no state, and `str` gives its short string."""

    _settings: PolicySettings
    _counter: ChatTokenCounter | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self._settings.name

    def __str__(self) -> str:
        return write_string(self.name, self._settings.options)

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
) -> tuple[CacheOperation, ...]:
    """What `process`, called before each assistant message and at the end, would have recorded.

    `layout` is called only by a policy that counts tokens. Its `generation_tokens` is taken for every reply, so it
    must not change as the history grows. `auto` takes the smaller of `window` and its own.
    """
    return walk(policy._settings, messages, CacheOperationHistory(), layout, window)


def scheduled_fields(policy: Policy, payload: Mapping[str, Any]) -> JsonDict:
    """The `drop_message` and `reposition` of a chat request, counted with the policy's own counter."""
    return wire_fields(schedule(policy, payload["messages"], layout=_layout(policy, payload, None)))


def completed(policy: Policy, load_counter: Callable[[], ChatTokenCounter], window: int) -> Policy:
    """The policy with what a server would supply: a counter if it lacks one, and the smaller of the two windows."""
    settings, counter = policy._settings, policy._counter
    if settings.name == "auto":
        window = min(window, settings.window or window)
        settings = replace(settings, window=window, reserve=settings.reserve_in(window))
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
    counter = policy._counter
    return partial(
        steady_layout, request.messages, lambda part: PolicyContext(replace(request, messages=part)).layout(counter)
    )


def steady_layout(
    messages: Sequence[JsonDict], lay_out: Callable[[Sequence[JsonDict]], ChatMessageTokenLayout]
) -> ChatMessageTokenLayout:
    """Some templates open a reply after a user message and not after a result. The first request's opening is used
    throughout, or past decisions would change with the last message."""
    layout = lay_out(messages)
    first_reply = next((n for n in range(1, len(messages)) if messages[n].get("role") == "assistant"), None)
    if first_reply is None:
        return layout
    return replace(layout, generation_tokens=lay_out(messages[:first_reply]).generation_tokens)


def parse_policy(text: str, *, counter: ChatTokenCounter | None = None) -> Policy:
    """Reads a short string, such as `rolling:keep=12`. It opens nothing, so `text` may come from anyone."""
    name, written = split_string(text)
    if "tokenizer" in written:
        raise PolicyError("tokenizer is for load_policy and policy files: leave it out here, as a server uses its own")
    return build_policy(name, read_options(name, written), counter)


def load_policy(spec: str | os.PathLike[str], *, counter: ChatTokenCounter | None = None) -> Policy:
    """Reads a short string or a TOML file. Either may name a `tokenizer`, which is loaded unless `counter` is given."""
    if not isinstance(spec, os.PathLike) and not names_a_file(spec):
        return build_policy(*read_string(spec, LOADABLE), counter)
    path = Path(os.path.expanduser(spec))
    try:
        return build_policy(*read_file(path), counter, path.parent)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from error


def build_policy(
    name: str, options: Mapping[str, Any], counter: ChatTokenCounter | None = None, folder: Path | None = None
) -> Policy:
    """From options that have been read. A `tokenizer` among them is looked for in `folder` first."""
    settings = checked_settings(name, {option: value for option, value in options.items() if option != "tokenizer"})
    if "tokenizer" in options and counter is None and settings.counts_tokens:
        counter = _load_counter(options["tokenizer"], folder)
    return Policy(settings, counter)


def settings_of(policy: Policy) -> PolicySettings:
    return policy._settings


def read_kinds(policy: Policy, messages: Sequence[Mapping[str, Any]]) -> list[SeenMessage]:
    """What each is to the policy, of a reply and the messages that answer it."""
    return list(read_entries([{"role": "user"}, *messages], policy._settings))[1:]


def options_of(policy: Policy) -> dict[str, Any]:
    """Those that its short string spells out."""
    return policy._settings.options


def _load_counter(tokenizer: str, folder: Path | None) -> ChatTokenCounter:
    from akv.agent.policies.utils.tokenization import ModelTokenCounter

    tokenizer = os.path.expanduser(tokenizer)
    if folder is not None and os.path.isdir(folder / tokenizer):
        tokenizer = str(folder.absolute() / tokenizer)
    try:
        return ModelTokenCounter(tokenizer)
    except (ModuleNotFoundError, ValueError) as error:
        raise PolicyError(str(error)) from error
