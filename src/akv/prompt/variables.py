"""From a request's settings to the variables of a chat template, alike on the server and in the client's counter."""

from collections.abc import Mapping
from typing import Any


def template_variables(hints: Mapping[str, object], chat_template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """`hints` come from a dialect's own fields, where None leaves one to the template. The explicit ones win."""
    variables: dict[str, Any] = {"enable_thinking": False} if hints.get("reasoning_effort") == "none" else {}
    variables |= {name: value for name, value in hints.items() if value is not None}
    variables |= chat_template_kwargs or {}
    variables.pop("preserve_thinking_history", None)  # it chooses the rendering
    return variables
