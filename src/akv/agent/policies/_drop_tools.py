"""Tools with which a model drops results that it no longer needs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from akv.agent._history import CacheAction, CacheOperationHistory, dropped_ids
from akv.agent._json import JsonDict
from akv.agent.policies._tool_calls import (
    Arguments,
    CallError,
    function_schema,
    parse_arguments,
    parse_message_id,
    require_tool_name,
)

_MOST_IDS = 64
_MOST_NOTE_CHARACTERS = 1000
_VERDICTS = ("failed", "irrelevant", "resolved")


@dataclass(frozen=True, slots=True)
class DropContextTool:
    """The model names earlier tool results to drop. The first `protected_prefix_messages` are never candidates."""

    name: str = "drop_context"
    protected_prefix_messages: int = 2

    def __post_init__(self) -> None:
        require_tool_name(self.name)
        count = self.protected_prefix_messages
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise ValueError(f"protected_prefix_messages must be a non-negative integer, not {count!r}")

    @property
    def schema(self) -> JsonDict:
        """The same at every request, since a change of tools would start a new history."""
        return function_schema(self.name, self._description(), self._properties(), optional={"reposition"})

    def available_ids(self, messages: Sequence[JsonDict], history: CacheOperationHistory | None = None) -> list[int]:
        hidden = dropped_ids(history) if history else ()
        return [id for id in range(len(messages)) if self._is_candidate(messages, id) and id not in hidden]

    def execute(
        self,
        arguments: Arguments,
        *,
        messages: Sequence[JsonDict],
        cache_operation_history: CacheOperationHistory | None,
    ) -> JsonDict:
        available = self.available_ids(messages, cache_operation_history)
        try:
            action = self._action(parse_arguments(arguments, self._properties()), available.__contains__)
        except CallError as error:
            return error.receipt(available)
        return _granted(action) | {"next_turn_instruction": "Those results are now dropped. Go on with the task."}

    def read_result(
        self,
        arguments: Arguments,
        content: str,
        *,
        messages: Sequence[JsonDict],
        cache_operation_history: CacheOperationHistory | None,
    ) -> CacheAction | None:
        """The call's action, if the call is valid and its receipt grants exactly that."""
        try:
            # An id that something else has dropped meanwhile does not undo what the model was promised for the rest.
            action = self._action(parse_arguments(arguments, self._properties()), partial(self._is_candidate, messages))
            receipt = json.loads(content)
        except (CallError, TypeError, ValueError, RecursionError):
            return None
        agrees = isinstance(receipt, dict) and all(receipt.get(key) == value for key, value in _granted(action).items())
        return action if agrees else None

    def _is_candidate(self, messages: Sequence[JsonDict], id: int) -> bool:
        return self.protected_prefix_messages <= id < len(messages) and messages[id].get("role") == "tool"

    def _description(self) -> str:
        return "Drop earlier tool results that you no longer need, by message id."

    def _properties(self) -> JsonDict:
        ids = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1, "maxItems": _MOST_IDS}
        return {"message_ids": ids, "reposition": {"type": "boolean", "description": "Also free their room."}}

    def _action(self, fields: Mapping[str, Any], is_available: Callable[[int], bool]) -> CacheAction:
        given, reposition = fields.get("message_ids"), fields.get("reposition", False)
        if not isinstance(given, list | tuple) or not 1 <= len(given) <= _MOST_IDS:
            raise CallError("invalid_message_ids", f"message_ids must be a list of 1 to {_MOST_IDS} ids.")
        if not isinstance(reposition, bool):
            raise CallError("invalid_reposition", "reposition must be true or false.")
        ids = set(map(parse_message_id, given))
        if unavailable := [id for id in ids if not is_available(id)]:
            raise CallError("unavailable_message_id", f"Message {min(unavailable)} is not a result that you can drop.")
        return CacheAction(tuple(ids), reposition)


@dataclass(frozen=True, slots=True)
class DropWithNoteTool(DropContextTool):
    """Also asks for a verdict and a note. They stay visible: they are in the call, and only results are dropped."""

    name: str = "drop_with_note"

    def _description(self) -> str:
        return "Drop earlier tool results that you no longer need, by message id. Your verdict and note stay."

    def _properties(self) -> JsonDict:
        ids_and_reposition = DropContextTool._properties(self)
        note = {"type": "string", "minLength": 1, "maxLength": _MOST_NOTE_CHARACTERS}
        return {
            "message_ids": ids_and_reposition["message_ids"],
            "verdict": {"type": "string", "enum": list(_VERDICTS)},
            "note": note | {"description": "What to remember of them."},
            "reposition": ids_and_reposition["reposition"],
        }

    def _action(self, fields: Mapping[str, Any], is_available: Callable[[int], bool]) -> CacheAction:
        action, note = DropContextTool._action(self, fields, is_available), fields.get("note")
        if fields.get("verdict") not in _VERDICTS:
            raise CallError("invalid_verdict", f"verdict must be one of {', '.join(_VERDICTS)}.")
        if not isinstance(note, str) or not note.strip() or len(note) > _MOST_NOTE_CHARACTERS:
            raise CallError("invalid_note", f"note must be a text of 1 to {_MOST_NOTE_CHARACTERS} characters.")
        return action


def _granted(action: CacheAction) -> JsonDict:
    ids = list(action.drop_message_ids)
    return {"ok": True, "status": "scheduled", "selected_message_ids": ids, "reposition": action.reposition}
