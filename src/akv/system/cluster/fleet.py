"""The replicas behind an upstream: the proof that they can be exact, and what they say of their stores."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Sequence
from typing import Self

from akv.system.cache import History
from akv.system.cluster.planning import reply_plan
from akv.system.cluster.protocol import Handshake, Presence, Probe, ProtocolError, Report, Segment, Segments
from akv.system.cluster.upstream import RejectedError, Upstream, UpstreamError
from akv.system.contract import ModelError, Traits, UnavailableError

_logger = logging.getLogger(__name__)

_GREETINGS = 32  # each under a conversation key of its own, so that a router shows us its replicas


class Fleet:
    def __init__(self, upstream: Upstream, config: str, reports: Sequence[Report]) -> None:
        """`config` is the digest of our model's. Raises `ModelError` unless every replica is fit to serve it."""
        handshakes = [report.handshake for report in reports]
        self.upstream, self._config, self._first = upstream, config, handshakes[0]
        self.identity = self._first.identity
        self.sliding_windows = self._first.sliding_windows
        self.window = min(handshake.window_tokens for handshake in handshakes)
        self.capacity = min(map(_capacity, handshakes))
        self.latest = reports[-1].stats
        self._evicted_tokens = {report.handshake.replica: report.stats.evicted_tokens for report in reports}
        if fault := next(filter(None, map(self._fault, handshakes)), None):
            raise ModelError(fault)

    @classmethod
    async def meet(cls, upstream: Upstream, config: str) -> Self:
        """Raises `ModelError`, whose message is a clause about the upstream."""
        try:
            reports = await _greet(upstream)
            conversation = next(iter(reports))
            ranks = await _greet_ranks(upstream, conversation)
            upstream.ranks = max(len(ranks), 1)
            fleet = cls(upstream, config, [*reports.values(), *ranks])
            await fleet._try_a_plan(conversation)
        except (ProtocolError, RejectedError, UpstreamError) as error:
            needs_key = isinstance(error, RejectedError) and error.status in (401, 403)
            raise ModelError("its API key is missing or wrong: give --upstream-key" if needs_key else error) from error
        return fleet

    @property
    def traits(self) -> Traits:
        first, count = self._first, len(self._evicted_tokens)
        shape = f", {count} replicas seen" if count > 1 else ""
        shape += f", tensor parallelism {first.tensor_parallel_size}" if first.tensor_parallel_size > 1 else ""
        sizes = f"window {self.window:,}; cache {first.cache_tokens:,} tokens; store {first.store_size}"
        description = f"vLLM {first.vllm_version}{shape}; {first.dtype}; {sizes}"
        return Traits(description, self.window, self.capacity, operations="copied", is_shared=True)

    @property
    def evicted_tokens(self) -> int:
        return sum(self._evicted_tokens.copy().values())  # read from any thread

    async def probe(self, segments: Sequence[Segment], conversation: str) -> tuple[Presence, ...]:
        """Any request may meet a replica that was not there at the start, so each report is judged as those were."""
        try:
            report = await self.upstream.probe(Probe(tuple(segments)), conversation)
            fault = self._fault(report.handshake)
        except ProtocolError as error:
            fault = str(error)
        if fault:
            _logger.error("A request came to a replica that cannot serve it: %s", fault)
            raise UnavailableError("A replica of the upstream is not set up for this server; the log says how.")
        self.latest = report.stats
        self._evicted_tokens[report.handshake.replica] = report.stats.evicted_tokens
        return report.segments

    def _fault(self, handshake: Handshake) -> str | None:
        if handshake.refusal:
            return f"it cannot be exact, since {handshake.refusal}"
        if handshake.failure_policy != "fail":
            return f"its kv_load_failure_policy is {handshake.failure_policy}, which answers trimmed text: make it fail"
        if handshake.config != self._config:
            return f"it serves {handshake.model}, whose config.json is not that of our model"
        if handshake.identity != self.identity:
            return "its replicas differ in weights, dtype or quantization, now or since this server started"
        if handshake.window_tokens < self.window or _capacity(handshake) < min(self.capacity, self.window):
            return "a replica has a smaller window or cache than there was when this server started"
        return None

    async def _try_a_plan(self, conversation: str) -> None:
        """A router may lose fields that a probe does without."""
        history = History([0, 0])
        plan = reply_plan(history, Segments(history, secrets.token_hex(16)), self.identity, 2)
        fields = {"temperature": 0, "ignore_eos": True, "logprobs": 20}
        drawn = [each async for each in self.upstream.run(plan, fields, conversation)]
        if len(drawn) != 2 or not drawn[0].top_logprobs:
            raise UpstreamError("it does not pass on token ids and log-probabilities")


def _capacity(handshake: Handshake) -> int:
    return min(handshake.cache_tokens, handshake.store_tokens)


async def _greet(upstream: Upstream) -> dict[str, Report]:
    """By conversation key. A replica that is down must not keep a server from starting."""
    keys = [f"greeting-{number}" for number in range(_GREETINGS)]
    outcomes = await asyncio.gather(*(upstream.probe(Probe(), key) for key in keys), return_exceptions=True)
    reports = {key: outcome for key, outcome in zip(keys, outcomes, strict=True) if isinstance(outcome, Report)}
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (reports and isinstance(outcome, UpstreamError)):
            raise outcome
    return reports


async def _greet_ranks(upstream: Upstream, conversation: str) -> list[Report]:
    """Asks for each data-parallel rank in turn, since those of a dense model do not know of one another."""
    reports: dict[str, Report] = {}
    with contextlib.suppress(RejectedError):
        while True:
            report = await upstream.probe(Probe(), conversation, rank=len(reports))
            if reports.setdefault(report.handshake.replica, report) is not report:
                break
    return list(reports.values())
