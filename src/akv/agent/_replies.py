"""What a model answered."""

from dataclasses import dataclass, field

from akv.agent._json import JsonDict


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # as the model wrote them, which may not be valid JSON

    def as_openai(self) -> JsonDict:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True)
class GeneratedMessage:
    content: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    role: str = "assistant"
    reasoning_content: str | None = None

    def as_openai(self, *, include_reasoning_content: bool = False) -> JsonDict:
        """The message to append to the history."""
        message: JsonDict = {"role": self.role, "content": self.content}
        if include_reasoning_content and self.reasoning_content is not None:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message


@dataclass(frozen=True, slots=True)
class GenerationResult:
    message: GeneratedMessage
    finish_reason: str | None = None
    latency_seconds: float = 0.0
    usage: JsonDict = field(default_factory=dict)
    metadata: JsonDict = field(default_factory=dict)
