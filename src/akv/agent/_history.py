"""What a policy has decided so far in one conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from akv.agent._json import JsonDict


@dataclass(frozen=True, slots=True)
class CacheAction:
    """One decision: the messages to drop, and whether to reposition afterwards."""

    drop_message_ids: tuple[int, ...] = ()
    reposition: bool = False

    def __post_init__(self) -> None:
        _normalise_decision(self)


@dataclass(frozen=True, slots=True)
class CacheOperation:
    """A decision that runs after message `message_id`."""

    message_id: int
    drop_message_ids: tuple[int, ...] = ()
    reposition: bool = False

    def __post_init__(self) -> None:
        _require_natural("message_id", self.message_id)
        _normalise_decision(self)
        if not self.drop_message_ids and not self.reposition:
            raise ValueError("an operation must drop a message or reposition")
        if self.drop_message_ids and self.drop_message_ids[-1] > self.message_id:
            raise ValueError(
                f"the operation after message {self.message_id} cannot drop a later one ({self.drop_message_ids[-1]})"
            )


@dataclass(frozen=True, slots=True)
class CacheOperationHistory:
    """The operations so far, with digests of the messages and settings that they were decided on."""

    operations: tuple[CacheOperation, ...] = ()
    message_count: int = 0
    history_digest: str = ""
    context_digest: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "operations", tuple(self.operations))
        _require_natural("message_count", self.message_count)
        if any(first.message_id >= second.message_id for first, second in pairwise(self.operations)):
            raise ValueError("operations must be in increasing order of message_id")

    def to_dict(self) -> JsonDict:
        return {
            "operations": [
                {
                    "message_id": operation.message_id,
                    "drop_message_ids": list(operation.drop_message_ids),
                    "reposition": operation.reposition,
                }
                for operation in self.operations
            ],
            "message_count": self.message_count,
            "history_digest": self.history_digest,
            "context_digest": self.context_digest,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        try:
            operations = tuple(CacheOperation(**fields) for fields in data.get("operations", ()))
            return cls(**{**data, "operations": operations})
        except TypeError as error:
            raise ValueError(f"not a saved CacheOperationHistory: {error}") from error


def dropped_ids(history: CacheOperationHistory) -> frozenset[int]:
    return frozenset(message_id for operation in history.operations for message_id in operation.drop_message_ids)


def _normalise_decision(decision: CacheAction | CacheOperation) -> None:
    if not isinstance(decision.drop_message_ids, Iterable):
        raise ValueError(f"drop_message_ids must be a collection of message ids, not {decision.drop_message_ids!r}")
    ids = {_require_natural("a message id", message_id) for message_id in decision.drop_message_ids}
    object.__setattr__(decision, "drop_message_ids", tuple(sorted(ids)))
    if not isinstance(decision.reposition, bool):
        raise ValueError(f"reposition must be True or False, not {decision.reposition!r}")


def _require_natural(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ValueError(f"{name} must be a non-negative integer, not {value!r}")
    return value
