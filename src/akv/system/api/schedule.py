"""Operations on messages, and their translation to operations on tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from akv.system.engine import Operation


@dataclass(frozen=True, slots=True)
class Schedule:
    """All numbers are indices of existing messages, and no message is dropped before it has come."""

    drops: Mapping[int, Sequence[int]] = field(default_factory=dict)  # after this message, drop these
    repositions: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.drops or self.repositions)

    def on_tokens(self, message_ends: Sequence[int]) -> list[Operation]:
        spans = list(zip([0, *message_ends], message_ends, strict=False))
        return [
            Operation(
                index=message_ends[after],
                drop=tuple(spans[dropped] for dropped in self.drops.get(after, ())),
                reposition=after in self.repositions,
            )
            for after in sorted(self.drops.keys() | self.repositions)
        ]
