"""A tool with which a model gets a dropped result back."""

from collections.abc import Sequence
from dataclasses import dataclass

from akv.agent._history import CacheAction, CacheOperationHistory, dropped_ids
from akv.agent._json import JsonDict
from akv.agent.policies._labels import result_text
from akv.agent.policies._tool_calls import (
    Arguments,
    CallError,
    function_schema,
    parse_arguments,
    parse_message_id,
    require_tool_name,
)


@dataclass(frozen=True, slots=True)
class ReadDroppedTool:
    """Copies a dropped result's text from the history into a new result, without running its call again."""

    name: str = "read_dropped"

    def __post_init__(self) -> None:
        require_tool_name(self.name)

    @property
    def schema(self) -> JsonDict:
        description = "Read a dropped tool result again, by message id."
        return function_schema(self.name, description, {"message_id": {"type": "integer", "minimum": 0}})

    def available_ids(self, messages: Sequence[JsonDict], history: CacheOperationHistory | None = None) -> list[int]:
        """The dropped results. With no history, as when the server applies the policy, any of them may be."""
        candidates = range(len(messages)) if history is None else sorted(dropped_ids(history))
        return [id for id in candidates if id < len(messages) and messages[id].get("role") == "tool"]

    def execute(
        self,
        arguments: Arguments,
        *,
        messages: Sequence[JsonDict],
        cache_operation_history: CacheOperationHistory | None,
    ) -> JsonDict:
        available = self.available_ids(messages, cache_operation_history)
        try:
            id = parse_message_id(parse_arguments(arguments, ["message_id"]).get("message_id"))
            if id not in available:
                raise CallError("unavailable_message_id", f"Message {id} is not a dropped result.")
        except CallError as error:
            return error.receipt(available)
        return {"ok": True, "status": "read", "message_id": id, "content": result_text(messages[id], id)}

    def read_result(
        self,
        arguments: Arguments,
        content: str,
        *,
        messages: Sequence[JsonDict],
        cache_operation_history: CacheOperationHistory | None,
    ) -> CacheAction | None:
        """Reading asks nothing of the cache."""
        return None
