"""What a format's reader fills in: one record's messages, respelled as OpenAI's but not yet checked as a whole."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from akv.agent import JsonDict, ToolCall

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class NothingToReplayError(ValueError):
    """The record is sound, but it holds no conversation with a reply."""


@dataclass(slots=True)
class Transcript:
    format: str = ""
    messages: list[JsonDict] = field(default_factory=list)
    tools: list[JsonDict] = field(default_factory=list)
    task: str | None = None
    results_are_user_messages: bool = False
    request_length: int | None = None  # if the record may be one request of many: how many of the messages it sent
    changes: set[str] = field(default_factory=set)  # how this differs from the log, in words for the user

    def say(self, role: str, content: Any) -> None:
        self.messages.append({"role": role, "content": self.text(content)})

    def reply(self, content: Any, calls: Iterable[JsonDict] = (), reasoning: Any = None) -> None:
        optional = {"reasoning_content": self.text(reasoning), "tool_calls": list(calls)}
        self.say("assistant", content)
        self.messages[-1] |= {key: value for key, value in optional.items() if value}

    def result(self, call_id: Any, content: Any) -> None:
        self.messages.append({"role": "tool", "content": self.text(content), "tool_call_id": _id(call_id)})

    def text(self, content: Any) -> str:
        match content:
            case str():
                return content
            case None:
                return ""
            case list():
                return "".join(map(self._part, content))
            case {"type": kind} if kind in _TEXT_PARTS:
                return self.text(content.get("text"))
            case {"text": str(text)} if len(content) == 1:
                return text
        return json.dumps(content, ensure_ascii=False)  # a tool's value, logged before it was made text

    def _part(self, part: Any) -> str:
        match part:
            case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return text
            case {"type": "search_result", "content": content}:
                return self.text(content)
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                kind = kind.removeprefix("input_").removesuffix("_url")
                self.changes.add(f"content that is not text is read as '[{kind} omitted]'")
                return f"[{kind} omitted]"
        return self.text(part)

    def offer(self, tools: Any) -> None:
        """Takes tool schemas as any of the three APIs spells them."""
        for tool in as_list(tools or [], "tools"):
            match tool:
                case {"function": {"name": str()} as function}:
                    pass
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    self.offer([each | {"name": flat_name(namespace, each["name"])} for each in members])
                    continue
                case {"name": str(name)} if tool.get("type") in (None, "function", "custom"):
                    schema = tool.get("parameters") or tool.get("input_schema")
                    empty = _FREE_TEXT if tool.get("type") == "custom" else {"type": "object", "properties": {}}
                    description = tool.get("description") or ""
                    function = {"name": name, "description": description, "parameters": schema or empty}
                case _:
                    self.changes.add("a tool with no schema in the log, such as a provider's own, is left out")
                    continue
            self.tools.append({"type": "function", "function": function})


def call(call_id: Any, name: Any, arguments: Any) -> JsonDict:
    if not isinstance(name, str):
        raise ValueError("has a tool call without a function name")
    if not isinstance(arguments, str):
        arguments = "{}" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(_id(call_id), name, arguments).as_openai()


def task_name(value: Any) -> str | None:
    """A table that was exported has 12.0 for 12."""
    return None if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def flat_name(namespace: str | None, name: Any) -> Any:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def as_list(value: Any, what: str) -> list[Any]:
    """Data sets often keep a list as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"its {what} are a string that is not valid JSON: {error}") from error
    if value is None:
        raise NothingToReplayError(f"it has no list of {what}")
    if not isinstance(value, list):
        raise ValueError(f"it has no list of {what}")
    return value


def read_each(entries: Any, noun: str, read: Callable[[JsonDict], None]) -> None:
    """Reads a list of objects, and puts the place before any complaint."""
    for index, entry in enumerate(as_list(entries, f"{noun}s")):
        if not isinstance(entry, dict):
            raise ValueError(f"{noun} {index} is not an object")
        try:
            read(entry)
        except ValueError as error:
            raise ValueError(f"{noun} {index} {error}") from error
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"has no {error}" if isinstance(error, KeyError) else f"has a field of the wrong type ({error})"
            raise ValueError(f"{noun} {index} {cause}") from error


def _id(call_id: Any) -> str:
    return "" if call_id is None else str(call_id)
