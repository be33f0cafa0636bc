"""`CachePolicy`: takes a chat request, and returns it with the conversation's operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from akv.agent._context import PolicyContext, PolicyRequest
from akv.agent._digests import context_digest, history_digest
from akv.agent._history import CacheAction, CacheOperation, CacheOperationHistory, dropped_ids
from akv.agent._json import JsonDict, canonical_json, copy_json
from akv.agent._turns import Units, message_units, turn_ends

DropTrigger = Callable[[PolicyContext], bool]
MessageSelector = Callable[[PolicyContext], set[int]]
RepositionRule = Callable[[PolicyContext, set[int]], bool]

_PARTS = ("trigger", "selector", "reposition")
_RESERVED_KEYS = ("drop_message", "drop_rule", "reposition", "extra_body")


@dataclass(frozen=True, slots=True, kw_only=True)
class CachePolicy:
    """When to drop (`trigger`), what to drop (`selector`) and when to close the gaps (`reposition`).

    A policy keeps no state, so one serves any number of conversations: each passes its own history to `process`.
    """

    trigger: DropTrigger | None = None
    selector: MessageSelector | None = None
    reposition: RepositionRule | None = None

    def __post_init__(self) -> None:
        for name in _PARTS:
            part = getattr(self, name)
            if part is not None and not callable(part):
                raise TypeError(f"{name} must be callable or None, not {part!r}")

    def process(
        self,
        payload: Mapping[str, Any],
        *,
        cache_operation_history: CacheOperationHistory | None = None,
        options: Mapping[str, Any] | None = None,
        actions: CacheAction | Mapping[str, Any] | None = None,
        api_style: str | None = None,
        completed_call_message_ids: Iterable[int] | None = None,
    ) -> tuple[JsonDict, CacheOperationHistory]:
        """Returns a copy of `payload` with `drop_message` and `reposition`, and the history for the next call.

        A decision is made only if the messages grew since `cache_operation_history`, so a retry changes nothing.
        For this call alone, `options` replaces parts by name, or `actions` replaces the decision.
        """
        if options is not None and actions is not None:
            raise ValueError("give options or actions, not both: actions leave nothing for the parts to decide")
        policy = replace(self, **_known_fields("options", options, _PARTS)) if options is not None else self
        if actions is not None and not isinstance(actions, CacheAction):
            actions = CacheAction(**_known_fields("actions", actions, ("drop_message_ids", "reposition")))
        history = CacheOperationHistory() if cache_operation_history is None else cache_operation_history
        if not isinstance(history, CacheOperationHistory):
            raise TypeError("cache_operation_history must be a CacheOperationHistory; load a saved one with from_dict")

        messages = _messages_of(payload)
        units = message_units(messages)
        ends = turn_ends(messages, units, completed_call_message_ids)
        encoded = [canonical_json(message) for message in messages]
        settings_digest = context_digest(payload, api_style)
        _require_same_prefix(history, encoded, ends, settings_digest)

        if len(messages) > history.message_count:
            action = actions or policy._decide(PolicyContext(_request_of(payload, api_style, units, ends), history))
            operations = _record(history, action, len(messages) - 1)
            history = CacheOperationHistory(operations, len(messages), history_digest(encoded, ends), settings_digest)
        sent: JsonDict = copy_json(dict(payload))
        return sent | wire_fields(history.operations), history

    def _decide(self, context: PolicyContext) -> CacheAction:
        fired = self.trigger is not None and self.trigger(context)
        selected = set(self.selector(context)) - context.hidden if fired and self.selector is not None else set()
        drop_ids = tuple(selected)
        return CacheAction(drop_ids, self.reposition is not None and bool(self.reposition(context, selected)))


def _known_fields(argument: str, fields: Mapping[str, Any], known: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(fields, Mapping):
        raise TypeError(f"{argument} must be a mapping with the keys {', '.join(known)}, not {fields!r}")
    for name in fields:
        if name not in known:
            raise ValueError(f"{argument} has the unknown key {name!r}; the keys are {', '.join(known)}")
    return fields


def _messages_of(payload: Mapping[str, Any]) -> Sequence[JsonDict]:
    for key in _RESERVED_KEYS:
        if key in payload:
            raise ValueError(f"the payload already has {key!r}: pass the plain request body, and process adds the rest")
    messages = payload.get("messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("the payload must have a non-empty list of messages")
    return messages


def _require_same_prefix(
    history: CacheOperationHistory, encoded: Sequence[bytes], ends: Sequence[int], settings_digest: str
) -> None:
    count = history.message_count
    if history.operations and history.operations[-1].message_id >= count:
        problem = f"the history has an operation past its {count} messages"
    elif count == 0:
        return
    elif len(encoded) < count:
        problem = f"the history shrank from {count} messages to {len(encoded)}"
    elif settings_digest != history.context_digest:
        problem = "model, tools, chat_template_kwargs, reasoning_effort or api_style changed"
    elif history_digest(encoded[:count], ends) != history.history_digest:
        problem = f"one of the first {count} messages, or a turn end among them, changed"
    else:
        return
    raise ValueError(
        f"each request must extend the same history prefix, but {problem}. "
        "Only append messages, or start again with cache_operation_history=None"
    )


def _request_of(
    payload: Mapping[str, Any], api_style: str | None, units: Units, ends: tuple[int, ...]
) -> PolicyRequest:
    # The parts are the caller's code: a copy keeps them from changing what is sent.
    payload = copy_json(dict(payload))
    template_arguments = payload.get("chat_template_kwargs")
    return PolicyRequest(
        messages=tuple(payload["messages"]),
        call_index=len(ends),
        tools=tuple(payload.get("tools") or ()),
        enable_thinking=(template_arguments or {}).get("enable_thinking"),
        reasoning_effort=payload.get("reasoning_effort"),
        api_style=api_style,
        completed_call_message_ids=ends,
        message_units=units,
        chat_template_kwargs=template_arguments,
    )


def _record(history: CacheOperationHistory, action: CacheAction, message_id: int) -> tuple[CacheOperation, ...]:
    fresh = tuple(set(action.drop_message_ids) - dropped_ids(history))
    if not fresh and not action.reposition:
        return history.operations
    return (*history.operations, CacheOperation(message_id, fresh, action.reposition))


def wire_fields(operations: Sequence[CacheOperation]) -> JsonDict:
    fields = {
        "drop_message": {str(op.message_id): list(op.drop_message_ids) for op in operations if op.drop_message_ids},
        "reposition": [op.message_id for op in operations if op.reposition],
    }
    return {key: value for key, value in fields.items() if value}
