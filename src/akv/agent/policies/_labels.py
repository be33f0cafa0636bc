"""Labels that let a model name a tool result by its message id."""

from collections.abc import Iterable, Mapping
from typing import Any

from akv.agent._json import JsonDict


def label_results(messages: Iterable[Mapping[str, Any]]) -> list[JsonDict]:
    """A new list, in which the first line of each tool result is `[message ID]`.

    A label depends on the message's place alone, and labelling twice adds nothing, so a processed prefix stays as it
    was whether the labelled list or the plain one is kept. Text that looks like another message's label stays text.
    """
    return [
        {**message, "content": _labelled(message.get("content"), id)} if message.get("role") == "tool" else {**message}
        for id, message in enumerate(messages)
    ]


def result_text(message: Mapping[str, Any], message_id: int) -> str:
    """What the tool returned, without its label."""
    return _text(message.get("content")).removeprefix(_label(message_id))


def _label(message_id: int) -> str:
    return f"[message {message_id}]\n"


def _labelled(content: Any, message_id: int) -> Any:
    label = _label(message_id)
    if not isinstance(content, str | list | tuple | None):
        raise ValueError(f"message {message_id}: a result's content must be text or a list of parts; use json.dumps")
    if _text(content).startswith(label):
        return content
    if isinstance(content, list | tuple):
        return [{"type": "text", "text": label}, *content]
    return label + (content or "")


def _text(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content if isinstance(content, str) else ""
