"""A comparison as a table and as JSON."""

from dataclasses import asdict

from akv import __version__
from akv.agent import JsonDict
from akv.lab.estimate.comparison import Comparison
from akv.lab.estimate.counts import Estimate
from akv.lab.estimate.findings import caveats, heading, marks, verdicts
from akv.lab.terminal import Terminal, one_line

# Stored results must open in every later release: add keys freely, and never rename one or change its meaning.
_FORMAT_VERSION = 1


def to_json(comparison: Comparison) -> JsonDict:
    terms = comparison.terms
    return {
        "format": "akv-estimate",
        "format_version": _FORMAT_VERSION,
        "akv_version": __version__,
        "model": terms.model,
        "window_tokens": terms.window_tokens,
        "prices": asdict(terms.prices),
        "replies_cached": terms.replies_cached,
        "runs": [{"name": run.name, "format": run.format} for run in comparison.runs],
        "policies": [_policy_json(comparison, each) for each in comparison.estimates],
        "notes": list(caveats(comparison)),
    }


def _policy_json(comparison: Comparison, each: Estimate) -> JsonDict:
    prices, quality = comparison.terms.prices, comparison.scored(each)
    return {
        "policy": each.policy.name,
        "rival": each.policy.is_rival,
        "totals": asdict(each.counts) | {"cost_usd": each.cost_usd(prices)},
        "runs_acted_on": each.runs_acted_on,
        "overflowing_runs": each.overflowing_runs,
        "beaten_by": [rival.policy.name for rival in comparison.beaten_by(each)],
        "quality": quality and {"loss": asdict(quality.loss), "runs": quality.runs, "replies": quality.replies},
        "runs": [
            asdict(run.counts) | {"cost_usd": run.counts.cost_usd(prices), "overflows": run.overflows}
            for run in each.runs
        ],
    }


def table(comparison: Comparison) -> list[list[str]]:
    """The titles, and a row for each policy."""
    titles = ["policy", "acts on", "computed", "cached", "output", "peak", "USD", "of full"]
    rows = [[*titles, *(["loss"] if comparison.quality else []), ""]]
    full_usd = comparison.cost_usd(comparison.estimates[0])
    decimals = next((count for count in range(2, 8) if full_usd >= 10 ** (2 - count)), 8)
    for each in comparison.estimates:
        counts, usd = each.counts, comparison.cost_usd(each)
        tokens = counts.computed_tokens, counts.cached_tokens, counts.output_tokens, counts.peak_active_tokens
        row = [each.policy.name, f"{each.runs_acted_on:,}", *map(_short, tokens), f"{usd:,.{decimals}f}"]
        row.append(f"{usd / full_usd:.2f}")
        if quality := comparison.scored(each):
            loss = quality.loss
            row.append(f"{loss.value:+.3f}" + ("" if loss.low is None else f" ({loss.low:+.3f}, {loss.high:+.3f})"))
        elif comparison.quality:
            row.append("not tested")
        rows.append([*row, ", ".join(marks(comparison, each))])
    return rows


def print_table(comparison: Comparison) -> None:
    terminal, rows = Terminal(), table(comparison)
    terminal.say(heading(comparison) + "\n")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures, remarks in rows:  # never cut to the terminal's width: a policy's name is for copying
        cells = [one_line(name).ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remarks]
        print("  ".join(cells).rstrip())
    terminal.say("\n" + "\n".join(verdicts(comparison)) + "\n", "bold")
    terminal.say("\n".join(caveats(comparison)))


def _short(count: int) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "K")):
        if count >= size:
            return f"{count / size:.{(count < 10 * size) + (count < 100 * size)}f}{suffix}"
    return str(count)
