"""Finds the turns in a history. A turn is an assistant message with tool calls, and all their results."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from akv.agent._json import JsonDict

ROLES = ("system", "developer", "user", "assistant", "tool")

Units = tuple[tuple[int, ...], ...]


def message_units(messages: Sequence[JsonDict]) -> Units:
    """Groups message ids into turns and single messages, and refuses calls and results that do not pair up."""
    units: list[list[int]] = []
    unanswered: set[str] = set()
    for message_id, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {message_id} is a {type(message).__name__}, not a dict")
        role = message.get("role")
        if role not in ROLES:
            raise ValueError(f"message {message_id} has the role {role!r}; the roles are {', '.join(ROLES)}")
        if role == "tool":
            call_id = message.get("tool_call_id")
            if not isinstance(call_id, str) or call_id not in unanswered:
                raise ValueError(f"message {message_id} is a tool result with no call (tool_call_id {call_id!r})")
            unanswered.remove(call_id)
            units[-1].append(message_id)
        elif unanswered:
            break
        else:
            unanswered = _call_ids(message_id, message.get("tool_calls") or ()) if role == "assistant" else set()
            units.append([message_id])
    if unanswered:
        raise ValueError(f"message {units[-1][0]} has a tool call with no result (id {min(unanswered)!r})")
    return tuple(map(tuple, units))


def turn_ends(messages: Sequence[JsonDict], units: Units, declared: Iterable[int] | None) -> tuple[int, ...]:
    """The last result of each turn, or the caller's list, which may add user messages to those."""
    real = tuple(unit[-1] for unit in units if len(unit) > 1)
    if declared is None:
        return real
    ends = tuple(declared)
    allowed = {message_id for message_id, message in enumerate(messages) if message["role"] == "user"}.union(real)
    for end in ends:
        if type(end) is not int or end not in allowed:
            raise ValueError(f"completed_call_message_ids: {end!r} is neither a user message nor a turn's last result")
    if any(first >= second for first, second in pairwise(ends)):
        raise ValueError("completed_call_message_ids must be increasing")
    if missing := set(real).difference(ends):
        raise ValueError(f"completed_call_message_ids must include every turn's last result; missing {sorted(missing)}")
    return ends


def _call_ids(message_id: int, calls: Iterable[Any]) -> set[str]:
    ids: set[str] = set()
    for call in calls:
        call_id = call.get("id") if isinstance(call, Mapping) else None
        if not isinstance(call_id, str) or not call_id:
            raise ValueError(f"message {message_id} has a tool call with no id")
        if call_id in ids:
            raise ValueError(f"message {message_id} repeats the tool call id {call_id!r}")
        ids.add(call_id)
    return ids
