"""What an upstream turns out to be, at start: replicas that are proved exact, or ones whose cache cannot be edited.

That is settled once. A fleet that was exact is never served otherwise, whatever replica joins it.
"""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from akv.system.cluster import proof
from akv.system.cluster.fleet import Fleet, is_tested, release_of
from akv.system.cluster.job import EditingJob
from akv.system.cluster.protocol import SHORTEST_PROMPT, Probe, ProtocolError, Report
from akv.system.cluster.upstream import NoConnectorError, PlainPrompt, RejectedError, Upstream, UpstreamError
from akv.system.contract import ModelError, Operation, Request, Sampling, Traits, UnavailableError, Update

_logger = logging.getLogger(__name__)

_GREETINGS = 32  # each under a conversation key of its own, so that a router shows us its replicas
_NO_RANK = 2**20
_STORED_TOKENS = 300  # more than a chunk of LMCache's
_TEXT = "Which tokens spell 1234, and which spell internationalization?"
_SHORTEST = {"prompt": SHORTEST_PROMPT, "max_tokens": 1}


@dataclass(frozen=True, slots=True)
class Expectation:
    config: str  # the digest of our model's
    refusal: str | None = None  # why no connector could be exact, if that is known
    spell: Callable[[int], bytes] | None = None  # our tokenizer's


async def meet(upstream: Upstream, expected: Expectation) -> Fleet | Traits:
    """Traits alone if operations must be refused. Raises `ModelError`, whose message is a clause about the upstream."""
    try:
        return await _meet(upstream, expected)
    except (ProtocolError, RejectedError, UpstreamError, UnavailableError) as error:
        needs_key = isinstance(error, RejectedError) and error.status in (401, 403)
        raise ModelError("its API key is missing or wrong: give --upstream-key" if needs_key else error) from error


async def _meet(upstream: Upstream, expected: Expectation) -> Fleet | Traits:
    answers = await _greet(upstream)
    conversation, reports = next(iter(answers)), {key: each for key, each in answers.items() if each}
    await _try_fields(upstream, conversation)
    upstream.ranks = await _count_ranks(upstream, conversation)
    handshakes = [report.handshake for report in reports.values()]
    if all(handshake.refusal for handshake in handshakes):
        if other := next((each for each in handshakes if each.config not in (expected.config, "")), None):
            raise ModelError(f"it serves {other.model}, whose config.json is not that of our model")
        refusal = handshakes[0].refusal if handshakes else expected.refusal or "the upstream lacks AKV's connector"
        return await _without_operations(upstream, expected, conversation, str(refusal))
    if len(reports) < len(answers):
        raise ModelError("the connector is missing on some of its replicas: give it to all, or to none")

    ranks = [await upstream.probe(Probe(), conversation, rank) for rank in range(upstream.ranks)]
    fleet = Fleet(upstream, expected.config, [*reports.values(), *ranks])
    for version in sorted({each.vllm_version for each in handshakes if not is_tested(each.vllm_version)}):
        _logger.warning("The connector depends on vLLM's internals, and this is %s.", release_of(version))
    if refusal := await _prove(fleet, reports):
        _logger.error("Operations are refused, since %s. Please report this, with vLLM's version and flags.", refusal)
        return await _without_operations(upstream, expected, conversation, refusal)
    return fleet


async def _greet(upstream: Upstream) -> dict[str, Report | None]:
    """By conversation key; None where there is no connector. A replica that is down must not stop the start."""

    async def greet(key: str) -> Report | None:
        with contextlib.suppress(NoConnectorError):
            return await upstream.probe(Probe(), key)
        return None

    keys = [f"greeting-{number}" for number in range(_GREETINGS)]
    outcomes = await asyncio.gather(*map(greet, keys), return_exceptions=True)
    answers = {key: each for key, each in zip(keys, outcomes, strict=True) if not isinstance(each, BaseException)}
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not (answers and isinstance(outcome, UpstreamError)):
            raise outcome
    return answers


async def _takes(upstream: Upstream, conversation: str, fields: Mapping[str, Any], rank: int | None = None) -> bool:
    with contextlib.suppress(RejectedError):
        await upstream.complete({**_SHORTEST, **fields}, conversation, rank)
        return True
    return False


async def _try_fields(upstream: Upstream, conversation: str) -> None:
    """A router may lose some."""
    fields = {"temperature": 0, "ignore_eos": True, "logprobs": 20}
    drawn = [each async for each in upstream.run(PlainPrompt(SHORTEST_PROMPT, "trial", 2), fields, conversation)]
    if len(drawn) != 2 or not drawn[0].top_logprobs:
        raise UpstreamError("it does not pass on token ids and log-probabilities")
    if await _takes(upstream, conversation, {"cache_salt": ""}):  # which vLLM refuses, if it hears of it
        raise UpstreamError("it does not heed cache_salt, so API keys would share a cache")
    upstream.takes_biases = await _takes(upstream, conversation, {"logit_bias": {"0": 1}})


async def _try_salts(upstream: Upstream, conversation: str, length: int) -> None:
    """Some other connectors store entries by their tokens alone."""
    for _ in range(2):
        prompt = PlainPrompt(SHORTEST_PROMPT[:1] * length, secrets.token_hex(16), 1)
        if any([each.cached_tokens async for each in upstream.run(prompt, {"temperature": 0}, conversation)]):
            raise UpstreamError("its cache does not heed cache_salt, so API keys would share it")


async def _count_ranks(upstream: Upstream, conversation: str) -> int:
    """By asking for each in turn, since those of a dense model do not know of one another. A router may hide them."""
    if await _takes(upstream, conversation, {}, _NO_RANK):
        return 1
    ranks = itertools.count(1)
    while await _takes(upstream, conversation, {}, rank := next(ranks)):
        pass
    return rank


async def _prove(fleet: Fleet, reports: Mapping[str, Report]) -> str | None:
    """On each replica that was seen. Returns why they all failed, if they did."""
    if fleet.traits.room_tokens < proof.LONGEST_TOKENS:
        return None
    keys = {(each.handshake.replica, fleet.upstream.rank_of(key)): key for key, each in reports.items()}
    counts_runs = fleet.is_hybrid or any(each.handshake.has_sinks for each in reports.values())
    asks = [partial(_next_row, fleet, key) for key in keys.values()]
    failures = await asyncio.gather(*(proof.failure(ask, counts_runs) for ask in asks))
    if any(failures) and not all(failures):
        raise ModelError(f"on some of its replicas, {next(filter(None, failures))}")
    return failures[0]


async def _next_row(fleet: Fleet, conversation: str, tokens: list[int], operations: Sequence[Operation]) -> proof.Row:
    sampling = Sampling(temperature=0, max_tokens=1, top_logprobs=20)
    request = Request(tokens, operations, sampling, secrets.token_hex(16), conversation=conversation)
    updates: list[Update] = []
    await EditingJob(request, fleet, frozenset()).run(updates.append)
    return dict(updates[0].top_logprobs)


async def _without_operations(upstream: Upstream, expected: Expectation, conversation: str, refusal: str) -> Traits:
    model = next((each for each in await upstream.models() if each.get("max_model_len")), None)
    if not model:
        raise ModelError("its /v1/models gives no max_model_len, so it is not a vLLM")
    name = model.get("root") or model.get("id")  # nothing but its tokenizer shows that it is our model
    fields = {"prompt": _TEXT, "add_special_tokens": False, "return_token_ids": True}
    answer = await upstream.complete(_SHORTEST | fields, conversation)
    tokens = answer["choices"][0].get("prompt_token_ids") or ()
    if expected.spell and b"".join(map(expected.spell, tokens)).strip() != _TEXT.encode():
        raise ModelError(f"it serves {name}, whose tokenizer is not that of our model")
    if not (answer.get("usage") or {}).get("prompt_tokens_details"):
        _logger.warning("Every prompt will count as computed, unless vLLM is given --enable-prompt-tokens-details.")
    await _try_salts(upstream, conversation, min(_STORED_TOKENS, model["max_model_len"] // 2))
    version = re.match(r"vllm-([^-]+)", answer.get("system_fingerprint") or "")
    release, window = release_of(version[1]) if version else "vLLM", model["max_model_len"]
    description = f"{release} with {name}; window {window:,}; no operations, so auto rebuilds its view: {refusal}"
    return Traits(description, window, window, operations="refused", is_shared=True)
