from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    work: str
    unit: str
    ours: float
    other: float
    against: str
    target: float | None = None  # the least ratio that we aim for
    limit: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        """Above 1, we are the better."""
        return self.ours / self.other if self.unit == "tokens/s" else self.other / self.ours

    def to_json(self) -> dict[str, Any]:
        return {"ratio": self.ratio} | asdict(self)


def markdown(rows: Iterable[Row]) -> str:
    lines = [["work", "unit", "AKV", "other", "the other is", "limit", "AKV is better by", "target"]]
    for row in rows:
        target = "" if row.target is None else f"{row.target:g}x" + ("" if row.ratio >= row.target else ", missed")
        ours, other, limit = map(_figure, (row.ours, row.other, row.limit))
        lines.append([row.work, row.unit, ours, other, row.against, limit, f"{row.ratio:.2f}x", target])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
