"""One request on its way through vLLM: probe, restore, stream, and start again wherever that fails."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from akv.system.cache import Usage
from akv.system.cluster.enforcing import MOST_LISTED, draw_allowed, is_allowed
from akv.system.cluster.fleet import Fleet
from akv.system.cluster.planning import Route, check_recurrence, check_windows, recent_segments, reply_plan
from akv.system.cluster.protocol import Presence, SegmentPlan, Segments
from akv.system.cluster.upstream import Drawn, PlainPrompt, Upstream, UpstreamError
from akv.system.contract import (
    Generation,
    Request,
    Sampling,
    TooCostlyError,
    TooLongError,
    Traits,
    UnavailableError,
    UnsupportedError,
    Update,
)

_logger = logging.getLogger(__name__)

# After each failure in a row. The first is most often an eviction; a router needs a few to give up on a replica.
PAUSES_S = (0, 0.1, 0.25, 0.5, 1, 2, 4, 8)


class Job(ABC):
    """A reply is a series of stretches, each one request to vLLM."""

    def __init__(self, request: Request, upstream: Upstream, traits: Traits, stop_tokens: frozenset[int]) -> None:
        """Raises `TooLongError` or `UnsupportedError`."""
        if not upstream.takes_biases:
            _check_unbiased(request.sampling)
        self._generation = Generation(request, traits, stop_tokens)
        self.reply, self._history = self._generation.reply, self._generation.history
        self.restored = False  # it computed an entry again that was lost
        self._cached_tokens = 0  # of a plain prompt, once vLLM has said
        self._request, self._sampling, self._upstream = request, request.sampling, upstream
        self._room = self._generation.tokens_left
        self._seed = secrets.randbits(64) if self._sampling.seed is None else self._sampling.seed
        self._stretch_start = 0  # in the reply
        self._least_to_compute = len(self._history) + 1
        self._failures = 0  # since the last progress

    @property
    def _is_finished(self) -> bool:
        return not self._generation.tokens_left

    async def run(self, deliver: Callable[[Update], None]) -> None:
        while not self._is_finished:
            try:
                await self._restore()
                while not self._is_finished:
                    await self._stream(deliver)
            except UpstreamError as error:
                if self._failures == len(PAUSES_S):
                    _logger.error("Giving up on a request, since the upstream keeps failing: %s", error)
                    raise UnavailableError("The upstream is failing; the server's log says why.") from error
                self._failures += 1
                await asyncio.sleep(PAUSES_S[self._failures - 1])

    @abstractmethod
    async def _restore(self) -> None:
        """Makes a replica ready for `_plan`."""

    @abstractmethod
    def _plan(self, place: int, max_tokens: int) -> SegmentPlan | PlainPrompt:
        """For the token at this place in the reply."""

    @abstractmethod
    def _update(self, drawn: Drawn) -> Update:
        """Adds the token to the reply."""

    async def _stream(self, deliver: Callable[[Update], None]) -> None:
        """One stretch, and one token more if the guide ended it."""
        guide, is_seeded = self._request.guide, self._sampling.seed is not None and not self._sampling.is_greedy
        # vLLM cannot resume a random stream, so a seeded stretch that was cut off is run again from its start.
        place = self._stretch_start if is_seeded else len(self.reply)
        is_forced = guide and self.reply and place == len(self.reply) and np.count_nonzero(guide.allowed()) == 1
        fields = self._fields(place) | ({"seed": self._seed_at(place, 0)} if is_seeded else {})
        if is_forced or not await self._follow(place, fields, deliver):
            self._accept(await self._draw_allowed(), deliver)
        self._stretch_start = len(self.reply)

    async def _follow(self, place: int, fields: dict[str, Any], deliver: Callable[[Update], None]) -> bool:
        """False if it comes to a token that the guide does not allow."""
        plan = self._plan(place, 1 if place and self._sampling.presence_penalty else self._room - place)
        start = place
        async with contextlib.aclosing(self._upstream.run(plan, fields, self._request.conversation)) as stream:
            async for drawn in stream:
                if drawn.cached_tokens is not None and not start:  # a later stretch finds what the first computed
                    self._cached_tokens = drawn.cached_tokens
                if place < len(self.reply):
                    if drawn.token != self.reply[place]:  # another replica has rounded otherwise
                        break
                elif not self._accepts(drawn.token):
                    return False
                else:
                    self._accept(drawn, deliver)
                    if self._is_finished:
                        break
                place += 1
        return True

    def _accepts(self, token: int) -> bool:
        guide, guard = self._request.guide, self._request.guard
        return is_allowed(guide.allowed(), token) if guide else not guard or guard.accepts(token)

    async def _draw_allowed(self) -> Drawn:
        guide = self._request.guide or self._request.guard
        assert guide
        mask = guide.allowed()
        if self._sampling.top_logprobs is None and np.count_nonzero(mask) == 1:
            return Drawn(int(mask.argmax()))
        return await draw_allowed(
            mask, partial(self._draw, self._plan(len(self.reply), 1)), self._upstream.takes_biases
        )

    async def _draw(self, plan: SegmentPlan | PlainPrompt, round_number: int, fields: dict[str, Any]) -> Drawn:
        seed = self._seed_at(len(self.reply), round_number)
        own = self._fields(len(self.reply), fields.get("logit_bias", {}))
        return await self._first_token(plan, own | fields | {"seed": seed, "logit_bias": own["logit_bias"]})

    async def _first_token(self, plan: SegmentPlan | PlainPrompt, fields: dict[str, Any]) -> Drawn:
        (drawn,) = [drawn async for drawn in self._upstream.run(plan, fields, self._request.conversation)]
        return drawn

    def _accept(self, drawn: Drawn, deliver: Callable[[Update], None]) -> None:
        if guide := self._request.guide or self._request.guard:
            guide.advance(drawn.token)
        self._least_to_compute, self._failures = len(self._history) + 1, 0
        deliver(self._update(drawn))

    def _fields(self, place: int, bans: Mapping[str, float] | None = None) -> dict[str, Any]:
        """For a stretch that starts at this place. What is left out, vLLM takes from generation_config.json."""
        sampling = self._sampling
        # Where an operation follows the last token, vLLM's prompt for the first still holds what that drops.
        sees_dropped = not place and self._history.segment_starts[-1] == len(self._history)
        return {
            "logit_bias": _biases(sampling, self.reply[:place], bans or {}),
            "repetition_penalty": 1 if sees_dropped else sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "min_p": sampling.min_p,
            "temperature": 0 if self._sampling.is_greedy else min(sampling.temperature, 2),
            "top_p": sampling.top_p,
            "top_k": min(sampling.top_k, 2**31 - 1),
            "logprobs": sampling.top_logprobs,
            "ignore_eos": True,
            "stop_token_ids": sorted(self._generation.stop_tokens),
        }

    def _seed_at(self, place: int, round_number: int) -> int:
        """A draw that follows a rejected one must not share its noise."""
        digest = hashlib.sha256(f"{self._seed % 2**64} {place} {round_number}".encode()).digest()
        return int.from_bytes(digest[:8]) >> 1


class EditingJob(Job):
    """Through the connector."""

    def __init__(self, request: Request, fleet: Fleet, stop_tokens: frozenset[int]) -> None:
        super().__init__(request, fleet.upstream, fleet.traits, stop_tokens)
        self._fleet = fleet
        self._usage: Usage | None = None
        self._has_guessed = False
        self._guessed_tokens: int | None = None  # that the prompt needs computed, for the first plan to check
        if self._history.peak_positions == fleet.window:  # vLLM wants room for a token after each segment
            raise TooLongError("window", fleet.window, fleet.window, 1)
        self._segments = Segments(self._history, request.salt)
        check_windows(self._history, self._segments, fleet.sliding_windows, self._room)
        if fleet.is_hybrid:
            check_recurrence(self._history)

    async def _restore(self) -> None:
        if self._has_guessed and not self.reply:
            self._fleet.foresight.was_wrong()
        guess = self._guess()
        self._has_guessed = guess is not None
        route = guess or await self._probe(recent_segments(self._history))
        if route.needs_unprobed:
            route = await self._probe(range(self._history.operation_count + 1))
        if not guess and route.usage.computed_tokens < self._least_to_compute:
            self._least_to_compute, self._failures = route.usage.computed_tokens, 0
        if (most := self._generation.most_computed_tokens) is not None and route.usage.computed_tokens > most:
            raise TooCostlyError
        self._usage = route.usage
        is_evicted = route.usage.miss is not None and route.usage.miss.reason == "evicted"
        self.restored |= is_evicted or (bool(self.reply) and route.usage.computed_tokens > 1)
        for plan in route.restorations(self._fleet.identity):
            await self._first_token(plan, {"temperature": 0})
        if self._history.segment_starts[-1] == len(self._history) and self.reply:
            # The prompt's last token is in a segment before the reply's, so no later plan would compute it.
            await self._first_token(self._plan(0, 1), {"temperature": 0})

    def _guess(self) -> Route | None:
        """A hybrid's turn is several plans, and a router holds a failed plan against a prefill worker."""
        if self._usage or self._fleet.is_hybrid or self._upstream.is_split:
            return None
        history, (last,) = self._history, self._segments.pick([self._history.operation_count])
        if not len(last.tokens) or not (presence := self._fleet.foresight.guess(self._request.conversation, last)):
            return None
        lengths = {n: history.segment_stops[n] - history.segment_starts[n] for n in recent_segments(history)}
        whole = {number: Presence(((0, length),), length, forks=False) for number, length in lengths.items()}
        route = Route(history, self._segments, whole | {history.operation_count: presence})
        if route.usage.computed_tokens > (self._generation.most_computed_tokens or len(history)):
            return None
        self._guessed_tokens = route.usage.computed_tokens
        return route

    async def _probe(self, numbers: Sequence[int]) -> Route:
        presences = await self._fleet.probe(self._segments.pick(numbers), self._request.conversation)
        return Route(self._history, self._segments, dict(zip(numbers, presences, strict=True)), self._fleet.is_hybrid)

    def _plan(self, place: int, max_tokens: int) -> SegmentPlan:
        """A segment's key does not depend on its own tokens."""
        history = self._history.extended(self.reply[:place])
        new_tokens, self._guessed_tokens = self._guessed_tokens, None
        return replace(reply_plan(history, self._segments, self._fleet.identity, max_tokens), new_tokens=new_tokens)

    def _update(self, drawn: Drawn) -> Update:
        assert self._usage
        update = self._generation.add(drawn.token, self._usage, drawn.logprob, drawn.top_logprobs)
        if self._is_finished and not self._request.guide:  # whose last tokens may be forced, and never computed
            (last,) = self._segments.pick([self._history.operation_count])
            self._fleet.foresight.remember(self._request.conversation, last, self.reply)
        return update


def _check_unbiased(sampling: Sampling) -> None:
    """The penalties need biases wherever a reply starts again."""
    for name in "logit_bias", "min_p", "frequency_penalty", "presence_penalty":
        if getattr(sampling, name):
            raise UnsupportedError(
                f"{name} cannot be used while vLLM runs with speculative decoding. "
                "If it is the model's own default, send 0."
            )


def _biases(sampling: Sampling, earlier: Sequence[int], bans: Mapping[str, float]) -> dict[str, float]:
    """To vLLM the `earlier` part of a reply is prompt, so its frequency and presence penalties are sent as biases.

    vLLM would take presence again from a token that it then chose, which is why such a stretch is one token long.
    """
    biases = {str(token): bias for token, bias in sampling.logit_bias} | dict(bans)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(reversed(earlier)).items():  # the oldest are left out if there are too many
            penalty = sampling.frequency_penalty * count + sampling.presence_penalty
            # The repetition penalty comes next and divides it, given that a likely token's logit is positive.
            biases[str(token)] = biases.get(str(token), 0) - penalty * sampling.repetition_penalty
    return dict(islice(biases.items(), MOST_LISTED))
