"""What the page draws: totals for every run, and each turn of a sample of them."""

from akv.agent import JsonDict
from akv.lab.estimate import Counts, Recording, RunEstimate
from akv.lab.estimate.comparison import Comparison
from akv.lab.estimate.findings import caveats, heading, verdicts
from akv.lab.estimate.report import table
from akv.lab.page.message_map import message_map

_PREVIEW_LETTERS = 120


def page_data(comparison: Comparison) -> JsonDict:
    policies = []
    for each in comparison.estimates:
        quality = comparison.scored(each)
        policies.append(
            {
                "name": each.policy.name,
                "rival": each.policy.is_rival,
                "usd": comparison.cost_usd(each),
                "meanActive": each.mean_active_tokens,
                "loss": quality and [quality.loss.value, quality.loss.low, quality.loss.high],
            }
        )
    return {
        "heading": heading(comparison),
        "table": table(comparison),
        "verdicts": list(verdicts(comparison)),
        "caveats": list(caveats(comparison)),
        "window": comparison.terms.window_tokens,
        "runCount": len(comparison.runs),
        "policies": policies,
        "runs": [_run(comparison, place, recording) for place, recording in comparison.sample.items()],
    }


def _run(comparison: Comparison, place: int, recording: Recording) -> JsonDict:
    run, ends = recording.run, recording.whole.message_ends
    sizes = [stop - start for start, stop in zip([0, *ends], ends, strict=False)]
    return {
        "name": run.name,
        "messages": [[each["role"], size, _preview(each)] for each, size in zip(run.messages, sizes, strict=True)],
        "replies": recording.whole.reply_indices,
        "policies": [
            _by_turn(comparison, each.runs[place])
            | message_map(recording, each.policy, comparison.terms.window_tokens, each.runs[place].turns)
            for each in comparison.estimates
        ],
    }


def _by_turn(comparison: Comparison, run: RunEstimate) -> JsonDict:
    """A summary is paid for in the turn that it comes before."""
    active: list[int] = []
    computed, micro_usd, summaries = [], [], []
    spent_usd = 0.0
    for turn in run.turns:
        spent_usd += Counts.of([turn]).cost_usd(comparison.terms.prices)
        if turn.message_id is None:
            summaries.append(len(active))
            continue
        active.append(turn.active_tokens)
        computed.append(turn.computed_tokens)
        micro_usd.append(round(spent_usd * 1e6))
    return {"active": active, "computed": computed, "microUsd": micro_usd, "summaries": summaries}


def _preview(message: JsonDict) -> str:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls", ())]
    text = " ".join(" ".join([message["content"], *calls])[: 4 * _PREVIEW_LETTERS].split())
    return text[:_PREVIEW_LETTERS] + "…" * (len(text) > _PREVIEW_LETTERS)
