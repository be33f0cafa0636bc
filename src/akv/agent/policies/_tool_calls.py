"""What the cache tools share: the shape of a schema, reading a model's arguments, and refusing them."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from akv.agent._json import JsonDict

Arguments = str | Mapping[str, Any]  # as the model wrote them, or already parsed


class CallError(Exception):
    """A mistake of the model's. It goes back as the call's result, so that the model can try again."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def receipt(self, available_ids: Sequence[int]) -> JsonDict:
        error = {"code": self.code, "message": str(self)}
        return {"ok": False, "status": "error", "error": error, "available_message_ids": list(available_ids)}


def require_tool_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\S+", name):
        raise ValueError(f"name must be a string with no spaces, not {name!r}")


def function_schema(name: str, description: str, properties: JsonDict, optional: Collection[str] = ()) -> JsonDict:
    required = [key for key in properties if key not in optional]
    parameters = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def parse_arguments(arguments: Arguments, keys: Collection[str]) -> Mapping[str, Any]:
    try:
        fields = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise CallError("invalid_json", "The arguments are not valid JSON.") from None
    if not isinstance(fields, Mapping) or any(key not in keys for key in fields):
        raise CallError("invalid_arguments", f"The arguments must be an object with no keys but {', '.join(keys)}.")
    return fields


def parse_message_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise CallError("invalid_message_id", "A message id must be a non-negative integer.")
    return value
