"""From content blocks to chat messages."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from akv.system.api.body import Fields, as_text_parts
from akv.system.api.errors import unsupported
from akv.system.api.transcript import Transcript

# Claude Code opens its system prompt with a line that changes on each request, which would spoil every cache hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Block(Fields):
    """The fields of every kind of block that has a meaning here."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool = False
    source: Any = None
    content: Annotated[list["Block"], BeforeValidator(as_text_parts)] = Field(default_factory=list)


Blocks = Annotated[list[Block], BeforeValidator(as_text_parts)]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"


def transcript_of(system: Sequence[Block], messages: Sequence[Message]) -> Transcript:
    transcript = Transcript("messages")
    _allow(system, "system", "text")
    if instructions := "\n\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in system))):
        transcript.add({"role": "system", "content": instructions}, 0)
    for index, message in enumerate(messages):
        for chat_message in _translate(message, f"messages[{index}].content"):
            transcript.add(chat_message, index)
    return transcript


def _translate(message: Message, field: str) -> list[dict[str, Any]]:
    blocks = message.content
    own = {"role": message.role, "content": "".join(block.text for block in blocks)}
    if message.role == "assistant":
        _allow(blocks, field, "text", "thinking", "redacted_thinking", "tool_use")
        calls = [
            {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if block.type == "tool_use"
        ]
        return [own | {"reasoning_content": "".join(block.thinking for block in blocks), "tool_calls": calls}]
    if message.role == "system":
        _allow(blocks, field, "text")
        return [own | {"clear_at": message.clear_at}]
    _allow(blocks, field, "text", "tool_result")
    results = [_result(block) for block in blocks if block.type == "tool_result"]
    return [*results, own] if own["content"] or not results else results


def _result(block: Block) -> dict[str, Any]:
    text = "".join(map(_result_text, block.content))
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": f"[error] {text}" if block.is_error else text}


def _result_text(part: Block) -> str:
    """An agent resends a result for ever, so refusing what the model cannot read would end the run."""
    match part.type:
        case "document" if isinstance(part.source, dict) and part.source.get("type") == "text":
            return str(part.source.get("data", ""))
        case "text":
            return part.text
        case "search_result":
            return "".join(map(_result_text, part.content))
        case "tool_reference":
            return f"[tool {part.tool_name}]"
    return f"[{part.type} omitted]"


def _allow(blocks: Sequence[Block], field: str, *types: str) -> None:
    for index, block in enumerate(blocks):
        if block.type not in types:
            raise unsupported(
                f"{field}[{index}]", f"it has type {block.type!r}, and only {', '.join(types)} can be here"
            )
