"""Optuna's suggestions, over the options of the policy language."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from akv.lab.tune.search import price
from akv.lab.tune.study import Candidate, Refusal, Study
from akv.lab.tune.workload import Workload

_FIRST_ROUND, _LATER_ROUND = 32, 8
_MOST_TOOLS = 4


class Space:
    def __init__(self, workload: Workload, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._workload, self._seed = workload, seed
        self._tools = [name for name, _, _ in workload.tools[:_MOST_TOOLS]] if len(workload.tools) > 1 else []
        shortest, longest = (min(tokens, workload.window_tokens) for tokens in workload.prompt_range)
        self._ranges: dict[str, BaseDistribution] = {
            "policy": CategoricalDistribution(["rolling", "budget", "auto"]),
            "keep": IntDistribution(1, workload.most_replies, log=True),
            "drop": CategoricalDistribution(["results", "turns"]),
            "reposition": CategoricalDistribution(["always", "4turns", "never"]),
            "tokens": IntDistribution(shortest, longest, log=True),
            "keep_tools": CategoricalDistribution([False, True]),
        } | {f"tool {name}": CategoricalDistribution([False, True]) for name in self._tools}

    def suggest(self, study: Study) -> list[Candidate | Refusal]:
        """Optuna is told everything afresh, as a measurement changes the standing of candidates that it has seen."""
        sampler = optuna.samplers.TPESampler(seed=(self._seed * 1000 + study.rounds) % 2**32)
        history = optuna.create_study(sampler=sampler)
        for each in study.candidates:
            if each.options is not None:
                ranges = {name: self._ranges[name] for name in each.options}
                value = _standing(study, each)
                history.add_trial(optuna.trial.create_trial(params=each.options, distributions=ranges, value=value))
        trials = [history.ask() for _ in range(_LATER_ROUND if history.trials else _FIRST_ROUND)]
        return [price(self._workload, self._draw(trial), trial.params) for trial in trials]

    def _draw(self, trial: optuna.Trial) -> str:
        def draw(name: str) -> Any:
            among = self._ranges[name]
            if isinstance(among, IntDistribution):
                return trial.suggest_int(name, among.low, among.high, log=True)
            assert isinstance(among, CategoricalDistribution)
            return trial.suggest_categorical(name, among.choices)

        name = draw("policy")
        if name == "budget":
            options = {"tokens": int(float(f"{draw('tokens'):.2g}"))}  # a person will read it
        else:
            options = {each: draw(each) for each in (("keep", "drop", "reposition") if name == "rolling" else ["keep"])}
        written = [f"{option}={value}" for option, value in options.items()]
        if self._tools and draw("keep_tools") and (kept := [tool for tool in self._tools if draw(f"tool {tool}")]):
            written.append(f"keep_tools={'+'.join(kept)}")
        return f"{name}:{','.join(written)}"


def _standing(study: Study, candidate: Candidate) -> float:
    """Lower is better. The sampler goes by rank, so whatever is or looks unfit only has to come after the rest."""
    share = study.share(candidate)
    if candidate.overflowing_runs:
        return 300 + share
    if study.is_over(candidate) or (not study.is_within(candidate) and study.is_doubtful(candidate)):
        return 200 - share
    return share
