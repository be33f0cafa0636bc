"""From input items to chat messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from akv.system.api.body import Fields, as_text_parts
from akv.system.api.errors import ApiError, unsupported
from akv.system.api.responses.tools import flat_name
from akv.system.api.transcript import Transcript

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class _Part(Fields):
    type: str
    text: str = ""
    refusal: str = ""


_Parts = Annotated[list[_Part], BeforeValidator(as_text_parts)]


class Item(Fields):
    """The fields of every kind of item that has a meaning here."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)
    output: _Parts = Field(default_factory=list)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""


def transcript_of(instructions: str, items: Sequence[Item]) -> Transcript:
    transcript = Transcript("input")
    if instructions:
        transcript.add({"role": "system", "content": instructions}, 0)
    for index, item in enumerate(items):
        field = f"input[{index}]"
        if item.type in _RESULTS:
            content = _text(item.output, f"{field}.output", in_result=True)
            transcript.add({"role": "tool", "tool_call_id": item.call_id, "content": content}, index)
        elif item.type in ("reasoning", *_CALLS) or (item.type, item.role) == ("message", "assistant"):
            if not _continues_reply(transcript, item):
                transcript.add({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}, index)
            _add_to_reply(transcript.extend_last(index), item, field)
        elif item.type != "message":
            raise unsupported(f"{field}.type", f"send messages, reasoning, calls and their outputs, not {item.type!r}")
        elif item.role is None:
            raise ApiError(f"{field}.role must be given: nothing is stored here, so send items whole.", f"{field}.role")
        else:
            transcript.add({"role": item.role, "content": _text(item.content, f"{field}.content")}, index)
    return transcript


def _continues_reply(transcript: Transcript, item: Item) -> bool:
    """One reply comes back as several items. Text with no call after it was the end of a reply."""
    last = transcript.messages[-1] if transcript.messages else {}
    return last.get("role") == "assistant" and bool(item.type in _CALLS or last["tool_calls"] or not last["content"])


def _add_to_reply(message: dict[str, Any], item: Item, field: str) -> None:
    if item.type == "message":
        message["content"] += _text(item.content, f"{field}.content")
    elif item.type == "reasoning":
        summary = "\n\n".join(part.text for part in item.summary)
        message["reasoning_content"] += _text(item.content, f"{field}.content") or summary
    else:
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        function = {"name": flat_name(item.namespace, item.name), "arguments": arguments}
        message["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})


def _text(parts: Sequence[_Part], field: str, *, in_result: bool = False) -> str:
    texts = []
    for index, part in enumerate(parts):
        if part.type in _TEXT_TYPES:
            texts.append(part.text or part.refusal)
        elif in_result:  # an agent resends a result for ever, so refusing it would end the run
            texts.append(f"[{part.type.removeprefix('input_')} omitted]")
        else:
            raise unsupported(f"{field}[{index}]", f"it has type {part.type!r}, and the model reads only text")
    return "".join(texts)
