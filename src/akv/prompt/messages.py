"""Checks OpenAI-shaped messages and tools, and gives each one spelling, so that equal histories render equally."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from akv.prompt.errors import PromptError

# What a chat template reads. `role` and `content` are always there; any other key is there only if it is not empty.
Message = dict[str, Any]
Tool = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalise_messages(messages: Sequence[Mapping[str, Any]], field: str = "messages") -> list[Message]:
    check_not_empty(messages, field)
    return [normalise_message(message, f"{field}[{index}]") for index, message in enumerate(messages)]


def check_not_empty(messages: Sequence[object], field: str) -> None:
    if not messages:
        raise _invalid(field, "must hold at least one message")


def normalise_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool]:
    """Schemas keep their keys in the order given, because templates print them in that order."""
    for index, tool in enumerate(tools or ()):
        _function(tool, f"tools[{index}]")
    return [dict(tool) for tool in tools or ()]


def normalise_message(given: object, field: str) -> Message:
    source = _object(given, field)
    role = source.get("role")
    if role not in _ROLES:
        raise _invalid(f"{field}.role", f"must be one of {', '.join(_ROLES)}")
    for key in ("function_call", "audio"):
        if source.get(key):
            raise _invalid(f"{field}.{key}", "is not supported")
    optional: Message = {"name": _string(source, "name", field)}
    if role == "tool":
        optional["tool_call_id"] = _string(source, "tool_call_id", field)
    if role == "assistant":
        reasoning = _string(source, "reasoning_content", field) or _string(source, "reasoning", field)
        optional |= {"reasoning_content": reasoning, "tool_calls": _calls(source.get("tool_calls"), field)}
    return {
        "role": "system" if role == "developer" else role,
        "content": _content(source.get("content"), role, f"{field}.content"),
        **{key: value for key, value in optional.items() if value},
    }


def _content(content: object, role: str, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise _invalid(field, "must be a string, a list of text parts or null")
    return "".join(_part(part, role, f"{field}[{index}]") for index, part in enumerate(content))


def _part(given: object, role: str, field: str) -> str:
    part = _object(given, field)
    kind = part.get("type")
    if kind in ("text", "refusal"):
        return _string(part, kind, field)
    # An agent resends a tool's result for ever, so refusing its image would end the run.
    if role == "tool" and kind in ("image_url", "image"):
        return "[image omitted]"
    raise _invalid(field, f"has type {kind!r}, and only text is supported")


def _calls(calls: object, message_field: str) -> list[dict[str, Any]]:
    field = f"{message_field}.tool_calls"
    if not calls:
        return []
    if not isinstance(calls, list | tuple):
        raise _invalid(field, "must be a list")
    return [_call(call, f"{field}[{index}]") for index, call in enumerate(calls)]


def _call(call: Any, field: str) -> dict[str, Any]:
    function = _function(call, field)
    arguments = _arguments(function.get("arguments"), f"{field}.function.arguments")
    return {
        "id": _string(call, "id", field),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _arguments(arguments: object, field: str) -> dict[str, Any] | str:
    """Templates expect an object. Text that spells none stays text: the model once wrote it, and it is history now."""
    if arguments is None or arguments == "":
        return {}
    if not isinstance(arguments, str):
        return dict(_object(arguments, field))
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def _function(given: object, field: str) -> Mapping[str, Any]:
    holder = _object(given, field)
    if holder.get("type") not in (None, "function"):
        raise _invalid(f"{field}.type", "must be 'function'")
    function = _object(holder.get("function"), f"{field}.function")
    if not isinstance(function.get("name"), str):
        raise _invalid(f"{field}.function.name", "must be a string")
    return function


def _object(value: object, field: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise _invalid(field, "must be an object")
    return value


def _string(holder: Mapping[str, Any], key: str, field: str) -> str:
    value = holder.get(key)
    if value is not None and not isinstance(value, str):
        raise _invalid(f"{field}.{key}", "must be a string")
    return value or ""


def _invalid(field: str, complaint: str) -> PromptError:
    return PromptError(f"{field} {complaint}.", field)
