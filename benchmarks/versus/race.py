"""Interleaved rounds, so that a machine whose speed wanders is as fast for one side as for the other."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from versus.setup import Setup
from versus.table import Row

Side = TypeVar("Side")

_WORTH_ANOTHER_ROUND = 0.8  # of the peer's best speed


@dataclass(frozen=True, slots=True)
class Race:
    speeds: dict[str, list[float]]  # by side, one for each round
    best_peer: str | None

    def of(self, side: str) -> float:
        return median(self.speeds[side])

    def row(self, work: str, ours: str, other: str | None = None, **more: Any) -> Row:
        """`other` is one of our own sides, or by default the peer at its best."""
        figures = self.of(ours), self.of(other or self.best_peer)
        return Row(work, "tokens/s", *figures, other or f"llama.cpp, {self.best_peer}", details=self.speeds, **more)


def race(
    setup: Setup, work: str, speed: Callable[[Side], float], ours: Mapping[str, Side], peers: Mapping[str, Side]
) -> Race:
    """A setting of the peer that is far behind its best after two rounds takes no further part."""
    sides = {**ours, **peers}
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(setup.rounds):
        best = max((value for name in peers for value in speeds[name]), default=0)
        for name in list(sides)[:: -1 if number % 2 else 1]:
            if name in ours or number < 2 or max(speeds[name]) >= _WORTH_ANOTHER_ROUND * best:
                time.sleep(0.05)  # for the last side's threads to stop spinning
                speeds[name].append(speed(sides[name]))
    medians = {name: median(speeds[name]) for name in peers}
    if medians:
        setup.peer_speeds[work] = medians
    return Race(speeds, max(medians, key=medians.get, default=None))
