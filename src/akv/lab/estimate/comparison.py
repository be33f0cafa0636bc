"""Several policies on the same runs, and which of them win."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from akv.lab.estimate.counts import Estimate, RunEstimate, estimate
from akv.lab.estimate.defaults import Lineup, default_lineup
from akv.lab.estimate.prices import Prices
from akv.lab.estimate.recording import Recording
from akv.lab.policies import Policy, read_policy
from akv.lab.quality.proxy import Quality
from akv.lab.traces import Run
from akv.prompt import Renderer

_SAMPLE_RUNS = 100


@dataclass(frozen=True, slots=True)
class Terms:
    model: str
    window_tokens: int
    prices: Prices
    replies_cached: bool = True


@dataclass(frozen=True, slots=True)
class Comparison:
    terms: Terms
    runs: Sequence[Run]
    estimates: list[Estimate]  # full context first
    notes: list[str]
    sample: dict[int, Recording]  # by the run's place in `runs`
    quality: dict[str, Quality] = field(default_factory=dict)  # by policy

    def cost_usd(self, each: Estimate) -> float:
        return each.cost_usd(self.terms.prices)

    def scored(self, each: Estimate) -> Quality | None:
        """None also if the policy did not act before any reply that was scored."""
        quality = self.quality.get(each.policy.name)
        return quality if quality and (quality.changed_replies or each.policy.name == "full") else None

    def beaten_by(self, each: Estimate) -> list[Estimate]:
        """The rivals that cost less than a cache policy, and overflow no more often. The cheapest is first."""
        rivals = [rival for rival in self.estimates if rival.policy.is_rival and not each.policy.is_rival]
        fitting = [rival for rival in rivals if rival.overflowing_runs <= each.overflowing_runs]
        return sorted((rival for rival in fitting if self.cost_usd(rival) < self.cost_usd(each)), key=self.cost_usd)


def compare(
    runs: Sequence[Run],
    renderer: Renderer,
    terms: Terms,
    policies: Sequence[Policy] = (),
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    """Full context and `policies`, or else the default ones. `advance` is called after each run."""
    sample = {place: Recording(runs[place], renderer) for place in _spread(runs)}
    if policies:
        named = {policy.name: policy for policy in (read_policy("full"), *policies)}
        lineup = Lineup([[policy] for policy in named.values()], [])
    else:
        lineup = default_lineup(list(sample.values()), terms.window_tokens)
    tried = [policy for row in lineup.rows for policy in row]
    results: dict[str, list[RunEstimate]] = {policy.name: [] for policy in tried}
    for place, run in enumerate(runs):  # a run at a time, while the renderer still remembers its text
        recording = sample.get(place) or Recording(run, renderer)
        for policy in tried:
            results[policy.name] += estimate(
                [recording], policy, terms.window_tokens, replies_cached=terms.replies_cached
            ).runs
        advance()
    best = [
        min(
            (Estimate(policy, results[policy.name]) for policy in row),
            key=lambda each: (each.overflowing_runs, not each.runs_acted_on, each.cost_usd(terms.prices)),
        )
        for row in lineup.rows
    ]
    return Comparison(terms, runs, best, lineup.notes, sample)


def _spread(runs: Sequence[Run]) -> list[int]:
    """The places of runs at even steps from the longest to the shortest."""
    by_length = sorted(range(len(runs)), key=lambda place: -len(runs[place].messages))
    count = min(len(runs), _SAMPLE_RUNS)
    return [by_length[step * len(runs) // count] for step in range(count)]
