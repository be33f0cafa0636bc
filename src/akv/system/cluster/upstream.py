"""HTTP to vLLM, or to a router in front of several."""

import contextlib
import json
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import httpx

from akv.system.cluster import handover
from akv.system.cluster.protocol import FIELD, Probe, ProtocolError, Report, SegmentPlan, read_report, served

_TIMEOUT = httpx.Timeout(600, connect=5)  # a prompt may wait long in vLLM's queue, and nothing is sent meanwhile
_HEALTH_TIMEOUT_S = 5
_IDLE_S = 3  # vLLM closes a connection that is idle for 5
_MOST_IDLE_CLIENTS = 256
_PASSING_STATUSES = (408, 429)


class UpstreamError(Exception):
    """A failure that may pass: a replica has died, is busy, or no longer has what a plan needs."""


class RejectedError(Exception):
    """A request that the upstream would turn down again."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"it answered {status}: {reason}")
        self.status = status


class NoConnectorError(ProtocolError):
    """A probe was answered like any other prompt."""


@dataclass(frozen=True, slots=True)
class PlainPrompt:
    """What vLLM computes by itself, with its own prefix cache."""

    tokens: list[int]
    salt: str
    max_tokens: int

    def body(self) -> dict[str, Any]:
        fields = {"prompt": self.tokens, "cache_salt": self.salt, "max_tokens": self.max_tokens}
        return fields | {"stream_options": {"include_usage": True}}


@dataclass(frozen=True, slots=True)
class Drawn:
    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # likeliest first; may hold one more than was asked for
    cached_tokens: int | None = None  # of a plain prompt; vLLM says so only with the last token, and only if told to


class Upstream:
    """Belongs to one event loop."""

    def __init__(self, url: str, key: str | None = None, socket_path: str | None = None) -> None:
        self.ranks = 1  # data-parallel engines behind each address, each with a store of its own
        self.is_split = False  # into prefill and decode workers, as a probe's answer shows
        self.takes_biases = True  # a vLLM that drafts refuses `logit_bias` and `min_p`
        self._url, self._socket_path = url, socket_path
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._trusted = httpx.create_ssl_context()
        self._idle: list[httpx.AsyncClient] = []

    def rank_of(self, conversation: str) -> int:
        return zlib.crc32(conversation.encode()) % self.ranks

    async def probe(self, probe: Probe, conversation: str, rank: int | None = None) -> Report:
        """Raises `ProtocolError` where no connector of our version answers."""
        body = probe.body()
        if not probe.segments:  # a greeting, which either kind of upstream must understand
            body |= handover.carried(body)
        answer = await self.complete(body, conversation, rank)
        if FIELD not in (params := answer.get("kv_transfer_params") or {}):
            raise NoConnectorError("the connector is missing, or a router lost its messages")
        if handover.DECODER not in params:
            return read_report(answer)
        self.is_split = True
        return handover.joined(read_report(answer), read_report({"kv_transfer_params": params[handover.DECODER]}))

    async def complete(self, body: Mapping[str, Any], conversation: str, rank: int | None = None) -> dict[str, Any]:
        async with self._post(body, conversation, rank) as response:
            return _parse(await response.aread())

    async def models(self) -> list[dict[str, Any]]:
        async with self._client() as client:
            response = await client.get(f"{self._url}/v1/models")
        if not response.is_success:
            raise _failure(response.status_code, response.text)
        return list(_parse(response.content).get("data") or ())

    async def run(
        self, plan: SegmentPlan | PlainPrompt, fields: Mapping[str, Any], conversation: str
    ) -> AsyncGenerator[Drawn, None]:
        """At least one token. Closing it early aborts the request.

        Always streamed: a miss is then an event, and not a 500 that a router would hold against the replica.
        """
        body = {**fields, **plan.body(), "stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        last: list[Drawn] = []
        async with self._post(body, conversation) as response:
            async for event in _events(response):
                for choice in event.get("choices") or ():
                    if isinstance(plan, SegmentPlan) and not served(choice):
                        raise UpstreamError("a replica answered without carrying out the plan")
                    if choice.get("finish_reason"):
                        last = _read_tokens(choice)
                    else:
                        for drawn in _read_tokens(choice):
                            yield drawn
                if last and (details := (event.get("usage") or {}).get("prompt_tokens_details")):
                    last = [replace(drawn, cached_tokens=details.get("cached_tokens")) for drawn in last]
        if not last:
            raise UpstreamError("its stream ended early")
        for drawn in last:  # only now, since a reader that stops here would cost us the connection
            yield drawn

    async def is_healthy(self) -> bool:
        """The router's `/health` fails if any replica is down, and its `/readiness` only if too few are left."""
        with contextlib.suppress(UpstreamError):
            async with self._client() as client:
                if (await client.get(f"{self._url}/health", timeout=_HEALTH_TIMEOUT_S)).status_code < 500:
                    return True
                return (await client.get(f"{self._url}/readiness", timeout=_HEALTH_TIMEOUT_S)).is_success
        return False

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    @contextlib.asynccontextmanager
    async def _post(
        self, body: Mapping[str, Any], conversation: str, rank: int | None = None
    ) -> AsyncIterator[httpx.Response]:
        headers = {"X-Session-ID": conversation}
        if rank is not None or self.ranks > 1:
            headers["X-data-parallel-rank"] = str(self.rank_of(conversation) if rank is None else rank)
        url, body = f"{self._url}/v1/completions", handover.carried(body) if self.is_split else body
        async with self._client() as client, client.stream("POST", url, json=body, headers=headers) as response:
            if not response.is_success:
                raise _failure(response.status_code, (await response.aread()).decode(errors="replace"))
            yield response

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[httpx.AsyncClient]:
        """One for each request under way: a client's pool goes over all its connections for every request."""
        if self._idle:
            client = self._idle.pop()
        else:
            limits = httpx.Limits(keepalive_expiry=_IDLE_S)
            transport = httpx.AsyncHTTPTransport(verify=self._trusted, limits=limits, uds=self._socket_path)
            client = httpx.AsyncClient(headers=self._headers, timeout=_TIMEOUT, transport=transport, trust_env=False)
        try:
            yield client
        except httpx.RequestError as error:
            raise UpstreamError(f"it does not answer ({str(error) or type(error).__name__})") from error
        finally:
            self._idle.append(client)
            if len(self._idle) > _MOST_IDLE_CLIENTS:
                await self._idle.pop(0).aclose()


async def _events(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    rest = b""
    async for part in response.aiter_bytes():  # `aiter_lines` also splits at U+2028 and others that a reply may hold
        *lines, rest = (rest + part).split(b"\n")
        for data in (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")):
            event = {} if data == b"[DONE]" else _parse(data)
            if error := event.get("error"):
                status = error.get("code") if isinstance(error, dict) else None
                raise _failure(status if isinstance(status, int) else 500, json.dumps(error))
            yield event


def _parse(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(content), dict):
            return parsed
    raise UpstreamError("its answer is not a JSON object")


def _failure(status: int, text: str) -> Exception:
    reason = " ".join(text.split())[:300]
    if status >= 500 or status in _PASSING_STATUSES:
        return UpstreamError(f"it answered {status}: {reason}")
    return RejectedError(status, reason)


def _read_tokens(choice: Mapping[str, Any]) -> list[Drawn]:
    tokens = choice.get("token_ids") or ()
    if not (logprobs := choice.get("logprobs")):
        return [Drawn(token) for token in tokens]
    rows = zip(tokens, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [Drawn(token, logprob, _ranked(top)) for token, logprob, top in rows]


def _ranked(top: Mapping[str, float]) -> tuple[tuple[int, float], ...]:
    pairs = [(int(name.removeprefix("token_id:")), logprob) for name, logprob in top.items()]
    return tuple(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
