"""Parts that count turns."""

from dataclasses import dataclass

from akv.agent._context import PolicyContext
from akv.agent.policies._arguments import ROLES_OF_TARGET, Target, require_positive, require_target


@dataclass(frozen=True, slots=True)
class _TurnSchedule:
    after: int = 1
    every: int | None = 1

    def __post_init__(self) -> None:
        require_positive("after", self.after)
        if self.every is not None:
            require_positive("every", self.every)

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
    target: Target = "tool"

    def __post_init__(self) -> None:
        require_positive("count", self.count)
        require_target(self.target)

    def __call__(self, context: PolicyContext) -> set[int]:
        request = context.request
        expired_ends = request.completed_call_message_ids[: -self.count]
        if not expired_ends:
            return set()
        roles = ROLES_OF_TARGET[self.target]
        expired = range(expired_ends[-1] + 1)
        return {message_id for message_id in expired if request.messages[message_id]["role"] in roles} - context.hidden
