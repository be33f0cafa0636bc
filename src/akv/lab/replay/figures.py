"""Sums, rates and percentiles, from results as they are stored."""

from collections.abc import Sequence

import numpy as np

from akv.agent import JsonDict


def totals_of(turns: Sequence[JsonDict]) -> JsonDict:
    # A server that reports its cached tokens may leave the figure out when there are none.
    is_known = not turns or any(turn["computed_tokens"] is not None for turn in turns)
    computed = [turn["history_tokens" if turn["computed_tokens"] is None else "computed_tokens"] for turn in turns]
    return {
        "last_history_tokens": turns[-1]["history_tokens"] if turns else 0,
        "peak_active_tokens": max((turn["active_tokens"] for turn in turns), default=0),
        "computed_tokens": sum(computed) if is_known else None,
        **{key: sum(turn[key] for turn in turns) for key in ("output_tokens", "first_token_s", "whole_s")},
    }


def summary_of(policy: str, runs: int, results: Sequence[JsonDict]) -> JsonDict:
    """`results` are of those of the `runs` that were started."""
    turns = [turn for result in results for turn in result["turns"]]
    totals, wall_s = totals_of(turns), _busy_s(results)
    gaps = [(turn["whole_s"] - turn["first_token_s"], turn["output_tokens"] - 1) for turn in turns]
    return {
        "policy": policy,
        "runs": runs,
        "finished_runs": sum(result["error"] is None for result in results),
        "requests": len(turns),
        **{key: totals[key] for key in ("peak_active_tokens", "computed_tokens", "output_tokens")},
        "wall_s": wall_s,
        "requests_per_s": len(turns) / wall_s if wall_s else None,
        "output_tokens_per_s": totals["output_tokens"] / wall_s if wall_s else None,
        "whole_s": _percentiles([turn["whole_s"] for turn in turns]),
        "first_token_s": _percentiles([turn["first_token_s"] for turn in turns]),
        "per_token_s": _percentiles([seconds / tokens for seconds, tokens in gaps if tokens > 0]),
    }


def _percentiles(values: list[float]) -> dict[str, float | None]:
    return {f"p{rank}": float(np.percentile(values, rank)) if values else None for rank in (50, 95)}


def _busy_s(results: Sequence[JsonDict]) -> float:
    """The time in which any was running, so that a pause before a replay was resumed does not count."""
    busy_s = reached = 0.0
    for start, wall_s in sorted((result["started_at"], result["wall_s"]) for result in results):
        busy_s += max(0, wall_s - max(0, reached - start))
        reached = max(reached, start + wall_s)
    return busy_s
