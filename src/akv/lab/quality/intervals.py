"""95% confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

_LEVEL = 0.95


@dataclass(frozen=True, slots=True)
class Interval:
    value: float
    low: float | None  # None where the sample is too small to tell
    high: float | None

    def written(self, form: str) -> str:
        bounds = "" if self.low is None else f" ({self.low:{form}} to {self.high:{form}})"
        return f"{self.value:{form}}{bounds}"


def pass_rate(passes: int, trials: int) -> Interval:
    """Wilson's interval, which stays honest when all or none of the independent trials pass."""
    z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
    centre, spread = passes + z * z / 2, z * math.sqrt(passes * (trials - passes) / trials + z * z / 4)
    low, high = (centre - spread) / (trials + z * z), (centre + spread) / (trials + z * z)
    return Interval(passes / trials, max(0.0, low), min(1.0, high))


def ratio_over_tasks(rows: Iterable[tuple[str, float, float]]) -> Interval:
    """The sum of the numerators over the sum of the denominators, from rows of a task, a numerator and a denominator.

    Runs of one task resemble each other, so the task is the unit: Student's t on the cluster-robust standard error.
    """
    numerators: dict[str, float] = defaultdict(float)
    denominators: dict[str, float] = defaultdict(float)
    for task, numerator, denominator in rows:
        numerators[task] += numerator
        denominators[task] += denominator
    tasks, total = len(numerators), sum(denominators.values())
    ratio = sum(numerators.values()) / total
    if tasks < 2:
        return Interval(ratio, None, None)
    squares = sum((numerators[task] - ratio * denominators[task]) ** 2 for task in numerators)
    spread = _student_quantile(tasks - 1) * math.sqrt(squares * tasks / (tasks - 1)) / total
    return Interval(ratio, ratio - spread, ratio + spread)


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine, on a bounded range."""
    steps = 20_000
    width = math.pi / 2 / steps
    masses = [math.cos((step + 0.5) * width) ** (freedom - 1) for step in range(steps)]
    left, step = _LEVEL * sum(masses), 0
    while left > masses[step]:
        left -= masses[step]
        step += 1
    return math.sqrt(freedom) * math.tan((step + left / masses[step]) * width)
