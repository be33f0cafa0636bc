"""Parts that count tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from akv.agent._context import ChatTokenCounter, PolicyContext
from akv.agent.policies._arguments import ROLES_OF_TARGET, Target, require_method, require_positive, require_target


@dataclass(frozen=True, slots=True)
class _TokenThreshold:
    threshold: int
    counter: ChatTokenCounter

    def __post_init__(self) -> None:
        require_positive("threshold", self.threshold)
        _require_counter(self.counter)


@dataclass(frozen=True, slots=True)
class TokenTrigger(_TokenThreshold):
    """Fires when more than `threshold` tokens of the prompt are visible."""

    def __call__(self, context: PolicyContext) -> bool:
        return _visible_tokens(context, self.counter) > self.threshold


@dataclass(frozen=True, slots=True)
class TokenReposition(_TokenThreshold):
    """Repositions when the reply would start past position `threshold`, and there is a gap to close."""

    def __call__(self, context: PolicyContext, selected: set[int]) -> bool:
        gaps: set[int] = set()
        for operation in context.cache_operation_history.operations:
            gaps.update(operation.drop_message_ids)
            if operation.reposition:
                gaps.clear()
        # A dropped message holds on to its positions until a reposition.
        next_position = _visible_tokens(context, self.counter) + context.tokens(self.counter, gaps)
        gaps |= selected - context.hidden
        return next_position > self.threshold and context.tokens(self.counter, gaps) > 0


@dataclass(frozen=True, slots=True)
class TokenSelection:
    """Selects the oldest results, their assistant messages or both, until at most `tokens` are visible."""

    tokens: int
    counter: ChatTokenCounter
    target: Target = "tool"

    def __post_init__(self) -> None:
        require_positive("tokens", self.tokens)
        _require_counter(self.counter)
        require_target(self.target)

    def __call__(self, context: PolicyContext) -> set[int]:
        selected: set[int] = set()
        excess = _visible_tokens(context, self.counter) - self.tokens
        for group in self._in_order_of_expiry(context):
            if excess <= 0:
                break
            selected.update(group)
            excess -= context.tokens(self.counter, group)
        return selected

    def _in_order_of_expiry(self, context: PolicyContext) -> Iterator[list[int]]:
        """Each result by itself, except that a turn's last takes the assistant messages since the turn before."""
        messages, roles = context.request.messages, ROLES_OF_TARGET[self.target]
        for before, end in pairwise((-1, *context.request.completed_call_message_ids)):
            ids = [
                id for id in range(before + 1, end + 1) if messages[id]["role"] in roles and id not in context.hidden
            ]
            results = [id for id in ids if messages[id]["role"] == "tool"]
            yield from ([result] for result in results[:-1])
            yield [id for id in ids if messages[id]["role"] == "assistant"] + results[-1:]


def _visible_tokens(context: PolicyContext, counter: ChatTokenCounter) -> int:
    return context.layout(counter).prompt_tokens - context.tokens(counter, context.hidden)


def _require_counter(counter: object) -> None:
    require_method("counter", counter, "message_layout", "ModelTokenCounter(path)")
