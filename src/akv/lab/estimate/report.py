"""A comparison in sentences, as a table and as JSON. The terminal and the page both show it."""

from collections.abc import Iterator
from dataclasses import asdict

from akv import __version__
from akv.agent import JsonDict
from akv.lab.estimate.comparison import SAFE_LOSS_NATS, Comparison
from akv.lab.estimate.counts import Estimate
from akv.lab.terminal import Terminal
from akv.text import counted, one_line

# Stored results must open in every later release: add keys freely, and never rename one or change its meaning.
_FORMAT_VERSION = 1


def heading(comparison: Comparison) -> str:
    terms, prices = comparison.terms, comparison.terms.prices
    surcharge = f", and {prices.reposition:g} more if moved" if prices.reposition else ""
    requests = counted(comparison.estimates[0].counts.requests, "request")
    among = f" of {len(comparison.runs) + comparison.uncounted_runs:,}" if comparison.uncounted_runs else ""
    return (
        f"{counted(len(comparison.runs), 'run')}{among}, {requests}, "
        f"in the tokens of {terms.model} with a window of {terms.window_tokens:,}. "
        f"USD a million tokens: {prices.miss:g} computed, {prices.hit:g} cached{surcharge}, {prices.output:g} output."
    )


def marks(comparison: Comparison, each: Estimate) -> list[str]:
    """For the end of a policy's row."""
    found = [f"overflows on {each.overflowing_runs:,}"] if each.overflowing_runs else []
    if not comparison.is_tried(each):
        found.append("never acts")
    if any(each is rival for other in comparison.estimates for rival in comparison.beaten_by(other)):
        found.append("rival wins")
    return found


def recommendation(comparison: Comparison) -> str:
    chosen, full = comparison.recommended, comparison.estimates[0]
    if chosen.overflowing_runs:
        return (
            f"Recommended: a larger window, or {chosen.policy.name}, which overflows least: "
            f"on {counted(chosen.overflowing_runs, 'run')} of {len(comparison.runs):,}."
        )
    if not chosen.runs_acted_on:
        later = ", and a longer one would go on" if chosen.policy.drops_only_to_fit else ""
        return f"Recommended: {chosen.policy.name}. Every run counted fits the window with nothing dropped{later}."
    reason = "It keeps the most in view of those that fit the window"
    if chosen.policy.drops_only_to_fit:
        acted_on = f"{chosen.runs_acted_on:,} of {counted(len(comparison.runs), 'run')}"
        reason = f"It drops only when the window is nearly full, as in {acted_on}"
    if comparison.is_shown_safe(chosen):
        reason = f"It is the cheapest that fits the window with a measured loss under {SAFE_LOSS_NATS:g}"
    share = comparison.cost_usd(chosen) / comparison.cost_usd(full)
    return f"Recommended: {chosen.policy.name}. {reason}, at {share:.2f} of the cost of full context."


def verdicts(comparison: Comparison) -> Iterator[str]:
    cost, estimates = comparison.cost_usd, comparison.estimates
    best = min(estimates, key=lambda each: (each.overflowing_runs, cost(each)))
    if best.runs_acted_on and best is not comparison.recommended:
        among = " of those that overflow least" if any(each.overflowing_runs for each in estimates) else ""
        shown = best.mean_active_tokens / estimates[0].mean_active_tokens
        yield (
            f"The cheapest{among} is {best.policy.name}, at {cost(best) / cost(estimates[0]):.2f} of the cost of full "
            f"context, but the model sees only {shown:.0%} as much."
        )
    for each in estimates:
        # One that overflows is no choice anyway, unless all do.
        if (rivals := comparison.beaten_by(each)) and each.overflowing_runs <= comparison.recommended.overflowing_runs:
            rival = max(rivals, key=lambda rival: rival.mean_active_tokens)  # the one that gives up least
            shown = rival.mean_active_tokens / each.mean_active_tokens - 1
            yield (
                f"A rival wins: {rival.policy.name} costs {1 - cost(rival) / cost(each):.1%} less than "
                f"{each.policy.name}, with {abs(shown):.0%} {'fewer' if shown < 0 else 'more'} active tokens a turn."
            )


def caveats(comparison: Comparison) -> Iterator[str]:
    estimates = comparison.estimates
    if any(each.overflowing_runs for each in estimates):
        yield "A run that overflows the window would be refused. Its tokens are counted to its end even so."
    if comparison.uncounted_runs:
        yield "To save time, the runs counted are an even spread from short to long. --all counts every run."
    yield (
        f"Unseen is the share of the {comparison.copied['full'].uses:,} identifiers that replies copied from earlier "
        f"messages, in {counted(len(comparison.sample), 'run')}, that would have been out of view."
    )
    yield from comparison.notes
    for each in estimates:
        if (settings := each.policy.summarising) and each.runs_acted_on:
            yield (
                f"{each.policy.name} keeps the last {settings.keep_tokens:,} tokens, and pays for "
                f"{each.counts.summaries:,} of its summaries, taken to have {settings.summary_tokens:,} tokens each."
            )
    if count := sum(run.results_are_user_messages for run in comparison.runs):
        markers = [f",request_marker={run.request_marker}" for run in comparison.runs if run.request_marker]
        added = "".join(["results=user", *markers[:1]])
        yield f"In {counted(count, 'run')} results are user messages, so {added} was added. Serve with it."
    if not comparison.terms.replies_cached:
        yield "Each reply is computed again as part of the next prompt, as in a replay."
    if not comparison.quality:
        yield "Keeping less is cheaper, and may be worse: --quality measures that, with the model's weights and torch."
        return
    scored = next(iter(comparison.quality.values()))
    yield (
        f"Loss is a proxy for quality: the nats that a token of the recorded replies needs above full context's "
        f"{scored.full_nats:.3f}, with a 95% interval. It is measured on {counted(scored.runs, 'run')}, where the "
        f"policies act on at most {max(each.changed_replies for each in comparison.quality.values()):,} of the "
        f"{scored.replies:,} replies that fit the window."
    )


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
        "uncounted_runs": comparison.uncounted_runs,
        "recommended": comparison.recommended.policy.name,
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
        "copied_identifiers": asdict(comparison.copied[each.policy.name]),
        "quality": quality and {"loss": asdict(quality.loss), "runs": quality.runs, "replies": quality.replies},
        "runs": [
            asdict(run.counts) | {"cost_usd": run.counts.cost_usd(prices), "overflows": run.overflows}
            for run in each.runs
        ],
    }


def table(comparison: Comparison) -> list[list[str]]:
    """The titles, and a row for each policy."""
    titles = ["policy", "acts on", "computed", "cached", "output", "peak", "USD", "of full", "unseen"]
    rows = [[*titles, *(["loss"] if comparison.quality else []), ""]]
    full_usd = comparison.cost_usd(comparison.estimates[0])
    decimals = next((count for count in range(2, 8) if full_usd >= 10 ** (2 - count)), 8)
    for each in comparison.estimates:
        counts, usd = each.counts, comparison.cost_usd(each)
        tokens = counts.computed_tokens, counts.cached_tokens, counts.output_tokens, counts.peak_active_tokens
        row = [each.policy.name, f"{each.runs_acted_on:,}", *map(_short, tokens), f"{usd:,.{decimals}f}"]
        row += [f"{usd / full_usd:.2f}", f"{comparison.copied[each.policy.name].share:.1%}"]
        if quality := comparison.scored(each):
            loss = quality.loss
            row.append(f"{loss.value:+.3f}" + ("" if loss.low is None else f" ({loss.low:+.3f}, {loss.high:+.3f})"))
        elif comparison.quality:
            row.append("not tested")
        rows.append([*row, ", ".join(marks(comparison, each))])
    return rows


def print_table(comparison: Comparison) -> None:
    terminal, rows = Terminal(), table(comparison)
    terminal.say(recommendation(comparison) + "\n", "bold")
    terminal.say(heading(comparison) + "\n")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *figures, remarks in rows:  # never cut to the terminal's width: a policy's name is for copying
        cells = [one_line(name).ljust(widths[0]), *map(str.rjust, figures, widths[1:]), remarks]
        print("  ".join(cells).rstrip())
    terminal.say("\n".join(["", *verdicts(comparison), *caveats(comparison)]))


def _short(count: int) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "K")):
        if count >= size:
            return f"{count / size:.{(count < 10 * size) + (count < 100 * size)}f}{suffix}"
    return str(count)
