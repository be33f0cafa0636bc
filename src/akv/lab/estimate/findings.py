"""A comparison in sentences, which the terminal and the page both show."""

from collections.abc import Iterator

from akv.lab.estimate.comparison import Comparison
from akv.lab.estimate.counts import Estimate
from akv.lab.terminal import counted


def heading(comparison: Comparison) -> str:
    terms, prices = comparison.terms, comparison.terms.prices
    surcharge = f", and {prices.reposition:g} more if moved" if prices.reposition else ""
    return (
        f"{counted(len(comparison.runs), 'run')}, {counted(comparison.estimates[0].counts.requests, 'request')}, "
        f"in the tokens of {terms.model} with a window of {terms.window_tokens:,}. "
        f"USD a million tokens: {prices.miss:g} computed, {prices.hit:g} cached{surcharge}, {prices.output:g} output."
    )


def marks(comparison: Comparison, each: Estimate) -> list[str]:
    """For the end of a policy's row."""
    found = [f"overflows on {each.overflowing_runs:,}"] if each.overflowing_runs else []
    if each.policy.name != "full" and not each.runs_acted_on:
        found.append("never acts")
    if any(each is rival for other in comparison.estimates for rival in comparison.beaten_by(other)):
        found.append("rival wins")
    return found


def verdicts(comparison: Comparison) -> Iterator[str]:
    cost, estimates = comparison.cost_usd, comparison.estimates
    best = min(estimates, key=lambda each: (each.overflowing_runs, cost(each)))
    among = " of those that overflow least" if any(each.overflowing_runs for each in estimates) else ""
    saving = "" if best is estimates[0] else f", at {cost(best) / cost(estimates[0]):.2f} of the cost of full context"
    yield f"The cheapest{among} is {best.policy.name}{saving}."
    for each in estimates:
        if rivals := comparison.beaten_by(each):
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
    yield from comparison.notes
    for each in estimates:
        if (settings := each.policy.summarising) and each.runs_acted_on:
            yield (
                f"{each.policy.name} keeps the last {settings.keep_tokens:,} tokens, and pays for "
                f"{each.counts.summaries:,} of its summaries, taken to have {settings.summary_tokens:,} tokens each."
            )
    if count := sum(run.results_are_user_messages for run in comparison.runs):
        yield f"In {counted(count, 'run')} results are user messages, so results=user was added. Serve with it."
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
