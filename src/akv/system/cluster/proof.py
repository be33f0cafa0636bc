"""Proves a drop and a reposition on a running engine, against nothing but its own answers to plain prompts.

Two histories with operations have a plain prompt that must give the same answer:

- Tokens before a dropped span never saw it. So `A B, drop B, reposition, C` is `A C`.
- In a run of one token, attention averages equal values, so its entries differ only in their rotation. So a long run
  whose start is dropped and whose end is repositioned is a short run, if the keys were turned rightly.

Recurrent layers and attention sinks can count a run, and the former remember B. On such a model no plain prompt is the
same, and all that can be seen from outside is that each operation has an effect.
"""

import random
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from statistics import fmean

from akv.system.contract import Operation, UnsupportedError

Row = Mapping[int, float]  # the likeliest next tokens, and their log-probabilities
Ask = Callable[[list[int], Sequence[Operation]], Awaitable[Row]]  # each time with a new salt

LONGEST_TOKENS = 54  # that it needs room for
_KEPT, _DROPPED, _ASKED = 8, 40, 4
_ROUNDS = 4
_TOKENS = range(32, 127)  # in every vocabulary
_SAME = 1e-4
_MOST_ERROR = 1 / 3  # of the difference that the operation makes; rounding to bfloat16 gives about an eighth


async def failure(ask: Ask, counts_runs: bool) -> str | None:
    """A clause. Where one text leaves doubt it tries more, and judges them together."""
    sums = Counter[str]()
    for seed in range(_ROUNDS):
        sums.update(await _distances(ask, random.Random(seed)))
        if not (found := _judge(sums, counts_runs)):
            break
    return found


def _judge(sums: Mapping[str, float], counts_runs: bool) -> str | None:
    for name in "drop", "reposition":
        error, effect = sums[f"{name} error"], sums[name]
        if counts_runs and effect <= _SAME:
            return f"a trial {name} had no effect"
        if not counts_runs and error > max(_SAME, _MOST_ERROR * effect):
            return f"a trial {name} gave a wrong answer"
    return None


async def _distances(ask: Ask, chance: random.Random) -> dict[str, float]:
    kept, dropped, asked, one = (chance.choices(_TOKENS, k=length) for length in (_KEPT, _DROPPED, _ASKED, 1))
    end = _KEPT + _DROPPED
    text, run = kept + dropped + asked, one * end + asked

    without = await ask(text, [Operation(end, ((_KEPT, end),), True)])
    turned = await ask(run, [Operation(end, ((0, _DROPPED),), True)])
    try:
        left_in_place = await ask(run, [Operation(end, ((_KEPT, end),))])
        unturned = await ask(run, [Operation(end, ((_KEPT, end),), True)])
    except UnsupportedError:  # a gap inside a short sliding window
        left_in_place, unturned = await ask(run, []), turned
    return {
        "drop": _distance(without, await ask(text, [])),
        "drop error": _distance(without, await ask(kept + asked, [])),
        "reposition": _distance(unturned, left_in_place),
        "reposition error": _distance(turned, await ask(one * _KEPT + asked, [])),
    }


def _distance(one: Row, other: Row) -> float:
    """A token that a row does not list is taken to be as near as it can be."""
    floors = min(one.values()), min(other.values())
    return fmean(
        abs(one.get(token, min(floors[0], other.get(token, 0))) - other.get(token, min(floors[1], one.get(token, 0))))
        for token in {*one, *other}
    )
