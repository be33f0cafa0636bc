"""Draws one token among those that a guide allows, within what vLLM lets a request list.

A reply is streamed freely and checked here. Drawing again where a token is not allowed gives the same distribution as
masking first, and needs no grammar in vLLM, whose own would differ from ours in stop tokens and log-probabilities.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.system.cluster.upstream import Drawn

MOST_LISTED = 1024  # in `allowed_token_ids` or `logit_bias`
_ROUNDS_OF_BANS = 16
_BANNED = -100  # the lowest bias

Draw = Callable[[int, dict[str, Any]], Awaitable[Drawn]]  # given the round, which picks the seed, and more fields


def is_allowed(mask: NDArray[np.bool_], token: int) -> bool:
    return token < len(mask) and bool(mask[token])


async def draw_allowed(mask: NDArray[np.bool_], draw: Draw, may_ban: bool = True) -> Drawn:
    allowed: list[int] = np.flatnonzero(mask).tolist()
    if not allowed:
        raise RuntimeError("the request's guide allows none of the model's tokens")
    banned: set[int] = set()
    for number in range(_ROUNDS_OF_BANS if may_ban and len(allowed) > MOST_LISTED else 0):
        drawn = await draw(number + 1, {"logit_bias": {str(token): _BANNED for token in banned}, "logprobs": 20})
        if is_allowed(mask, drawn.token):
            return drawn
        banned |= {drawn.token, *(token for token, _ in drawn.top_logprobs if not is_allowed(mask, token))}
    # A seed gives each token its noise, so the winner among the groups' winners is the winner among all.
    while True:
        groups = [allowed[start : start + MOST_LISTED] for start in range(0, len(allowed), MOST_LISTED)]
        draws = (draw(_ROUNDS_OF_BANS + 1, {"allowed_token_ids": group}) for group in groups)
        winners = await asyncio.gather(*draws)
        if len(winners) == 1:
            return winners[0]
        allowed = [winner.token for winner in winners]
