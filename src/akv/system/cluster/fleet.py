"""The replicas behind an upstream: whether they can be exact, and what they say of their stores."""

import logging
from collections.abc import Sequence

from akv.system.cluster.connector.settings import TESTED_VLLM
from akv.system.cluster.foresight import Foresight
from akv.system.cluster.protocol import Handshake, Presence, Probe, ProtocolError, Report, Segment
from akv.system.cluster.upstream import Upstream
from akv.system.contract import ModelError, Traits, UnavailableError

_logger = logging.getLogger(__name__)


class Fleet:
    def __init__(self, upstream: Upstream, config: str, reports: Sequence[Report]) -> None:
        """`config` is the digest of our model's. Raises `ModelError` unless every replica is fit to serve it."""
        handshakes = [report.handshake for report in reports]
        self.upstream, self._config, self._first = upstream, config, handshakes[0]
        self.identity = self._first.identity
        self.sliding_windows = self._first.sliding_windows
        self.is_hybrid = bool(self._first.checkpoint_tokens)
        self.foresight = Foresight()
        self.window = min(handshake.window_tokens for handshake in handshakes)
        self.capacity = min(map(_capacity, handshakes))
        self.latest = reports[-1].stats
        self._evicted_tokens = {report.handshake.replica: report.stats.evicted_tokens for report in reports}
        if fault := next(filter(None, map(self._fault, handshakes)), None):
            raise ModelError(fault)

    @property
    def traits(self) -> Traits:
        first, count = self._first, len(self._evicted_tokens)
        shape = f", {count} replicas seen" if count > 1 else ""
        shape += ", separate prefill and decode" if self.upstream.is_split else ""
        shape += f", tensor parallelism {first.tensor_parallel_size}" if first.tensor_parallel_size > 1 else ""
        sizes = f"window {self.window:,}; cache {first.cache_tokens:,} tokens; store {first.store_size}"
        description = f"{release_of(first.vllm_version)}{shape}; {first.dtype}; {sizes}"
        return Traits(description, self.window, self.capacity, first.checkpoint_tokens, "copied", is_shared=True)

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


def _capacity(handshake: Handshake) -> int:
    return min(handshake.cache_tokens, handshake.room_tokens)


def release_of(version: str) -> str:
    """For the first line."""
    return f"vLLM {version}" + ("" if is_tested(version) else f" (not tested: {TESTED_VLLM} is)")


def is_tested(version: str) -> bool:
    return version.partition("+")[0] == TESTED_VLLM
