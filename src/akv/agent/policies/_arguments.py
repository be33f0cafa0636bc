"""Refuses a part's bad arguments when it is built, not in the middle of a conversation."""

from typing import Literal

Target = Literal["tool", "assistant", "both"]

ROLES_OF_TARGET = {"tool": ("tool",), "assistant": ("assistant",), "both": ("tool", "assistant")}


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def require_target(target: object) -> None:
    if not isinstance(target, str) or target not in ROLES_OF_TARGET:
        raise ValueError(f"target must be 'tool', 'assistant' or 'both', not {target!r}")


def require_method(name: str, value: object, method: str, example: str) -> None:
    if isinstance(value, type) or not callable(getattr(value, method, None)):
        raise TypeError(f"{name} must be an object with a {method} method, such as {example}, not {value!r}")
