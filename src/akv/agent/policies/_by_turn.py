"""Parts that count turns."""

from dataclasses import dataclass
from typing import Literal

from akv.agent._context import PolicyContext

_ROLES_OF_TARGET = {"tool": ("tool",), "assistant": ("assistant",), "both": ("tool", "assistant")}


@dataclass(frozen=True, slots=True)
class _TurnSchedule:
    after: int = 1
    every: int | None = 1

    def __post_init__(self) -> None:
        _require_positive("after", self.after)
        if self.every is not None:
            _require_positive("every", self.every)

    def _is_due(self, context: PolicyContext) -> bool:
        turns_since = context.request.call_index - self.after
        if not context.new_turn or turns_since < 0:
            return False
        return turns_since == 0 if self.every is None else turns_since % self.every == 0


@dataclass(frozen=True, slots=True)
class TurnTrigger(_TurnSchedule):
    """Fires when turn number `after` ends, and again each `every` turns; `every=None` fires once."""

    def __call__(self, context: PolicyContext) -> bool:
        return self._is_due(context)


@dataclass(frozen=True, slots=True)
class TurnReposition(_TurnSchedule):
    """Repositions on the same schedule as `TurnTrigger`, whether or not anything was dropped."""

    def __call__(self, context: PolicyContext, selected: set[int]) -> bool:
        return self._is_due(context)


@dataclass(frozen=True, slots=True)
class TurnSelection:
    """Selects what is older than the last `count` turns: results, assistant messages, or both."""

    count: int
    target: Literal["tool", "assistant", "both"] = "tool"

    def __post_init__(self) -> None:
        _require_positive("count", self.count)
        if self.target not in _ROLES_OF_TARGET:
            raise ValueError(f"target must be 'tool', 'assistant' or 'both', not {self.target!r}")

    def __call__(self, context: PolicyContext) -> set[int]:
        request = context.request
        expired_ends = request.completed_call_message_ids[: -self.count]
        if not expired_ends:
            return set()
        roles = _ROLES_OF_TARGET[self.target]
        expired = range(expired_ends[-1] + 1)
        return {message_id for message_id in expired if request.messages[message_id]["role"] in roles} - context.hidden


def _require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
