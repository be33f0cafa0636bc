"""Whether the answer follows from the operations, and from nothing else."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from akv.checks.server import histories
from akv.checks.server.endpoint import LOOSE_END_TOKENS, Endpoint, Observation, distance
from akv.checks.server.findings import MOST_ROUNDING, Finding, FindingOutcome, RoundingJudge, require, without_logprobs
from akv.checks.server.histories import CLOSED_TWICE, VARIANTS, Dialogue, new_nonce, record

ROUNDING = "rounding is small"
_TRIM = "a drop that nothing saw is a trim"
EVICTION = "the answer survives eviction"
MOST_FILLER_TOKENS = 2**21
MOST_FILLER_S = 60
_FILLER_TOKENS = 512
_ADVICE = "To show it, run the server with a small cache (--kv-cache-tokens 2048) and no spilling to disk"


def measure_rounding(endpoint: Endpoint) -> tuple[RoundingJudge, Finding]:
    """How far apart answers come when one text, with nothing dropped from it, is computed in different pieces."""
    if not endpoint.has_logprobs:
        return RoundingJudge(None), without_logprobs(ROUNDING)
    distances = []
    for texts in histories.TEXTS, (record("C"), "Noted.", "Again?", record("D", words=8), "Name a colour."):
        nonce = new_nonce()
        for history in (Dialogue(texts[:stop]) for stop in (1, 3, 5)):
            grown, cold, again = endpoint.ask(history, nonce), endpoint.ask(history), endpoint.ask(history, nonce)
            distances += [distance(cold.logprobs, answer.logprobs) for answer in (grown, again)]
    rounding = max(distances)
    detail = f"{len(distances)} pairs that should agree are at most {rounding:.4f} apart; the limit is {MOST_ROUNDING}"
    outcome: FindingOutcome = "pass" if rounding <= MOST_ROUNDING else "fail"
    if outcome == "fail":
        detail += ". Quantised weights can round this much on llama.cpp: try a file in F16"
    return RoundingJudge(rounding), Finding(ROUNDING, outcome, detail, {"distance": rounding})


def check_operations(endpoint: Endpoint, judge: RoundingJudge) -> Iterator[Finding]:
    cold = [endpoint.ask(history) for history in VARIANTS]
    nonce = new_nonce()
    warm = [endpoint.ask(history, nonce) for history in VARIANTS]

    def pairs(*compared: tuple[Dialogue, Dialogue]) -> list[tuple[Observation, Observation]]:
        """Under one nonce: to a server that ignores an operation, its text or its length would pass for an effect."""
        return [(warm[VARIANTS.index(one)], warm[VARIANTS.index(other)]) for one, other in compared]

    h = histories
    yield judge.different("a drop changes the answer", pairs(*((h.WHOLE, history) for history in VARIANTS)))
    yield judge.different(
        "a reposition changes the answer",
        pairs((h.DROPPED_LATE, h.CLOSED_LATE), (h.DROPPED_EARLY, h.CLOSED_EARLY), (h.GAP_LEFT, h.GAP_CLOSED)),
    )
    yield judge.different(
        "a drop's timing matters", pairs((h.DROPPED_EARLY, h.DROPPED_LATE), (h.CLOSED_EARLY, h.CLOSED_LATE))
    )
    yield judge.different(
        "a reposition's timing matters",
        pairs((h.GAP_CLOSED, h.GAP_CLOSED_LATE), (h.CLOSED_EARLY, h.DROPPED_EARLY_CLOSED_LATE)),
    )
    if endpoint.is_hybrid:
        yield Finding(_TRIM, "not shown", "the model is a hybrid, whose recurrent layers see every token")
    else:
        yield judge.same(_TRIM, [(cold[VARIANTS.index(h.CLOSED_EARLY)], endpoint.ask(h.TRIMMED))])

    yield _given_reuse(judge.same("warm equals cold", zip(warm, cold, strict=True)), warm, cold)
    yield from _check_neighbour(endpoint, judge, cold)


def _check_neighbour(endpoint: Endpoint, judge: RoundingJudge, cold: Sequence[Observation]) -> Iterator[Finding]:
    """One request keeps the entries that others drop and move: first between its visits, then at the same time."""
    ask = partial(endpoint.ask, nonce=new_nonce())
    before = ask(histories.WHOLE)
    ask(histories.CLOSED_TWICE)
    following, after = ask(histories.WHOLE.then("Go on.")), ask(histories.WHOLE)
    with ThreadPoolExecutor(len(VARIANTS)) as pool:
        together = list(pool.map(ask, VARIANTS))
    yield judge.same("a drop leaves a neighbour's answer", [(before, after), *zip(together, cold, strict=True)])
    again_tokens = max(following.computed_tokens - (following.prompt_tokens - before.prompt_tokens), 0)
    computed = f"the neighbour's next turn computed {again_tokens} of its {before.prompt_tokens} old tokens again"
    yield require("a drop leaves a neighbour's cache", [computed] * (again_tokens > LOOSE_END_TOKENS), computed)


def _given_reuse(finding: Finding, warm: Sequence[Observation], cold: Sequence[Observation]) -> Finding:
    """Agreement shows nothing unless one side was read from the cache and the other was not."""
    saved = max(other.computed_tokens - one.computed_tokens for one, other in zip(warm, cold, strict=True))
    if finding.outcome == "pass" and saved < histories.RECORD_WORDS:
        return Finding(finding.name, "not shown", "by the server's counters, warm requests computed as much as cold")
    return finding


def check_eviction(endpoint: Endpoint, judge: RoundingJudge) -> Iterator[Finding]:
    """Pushes a conversation out of the cache with others, and asks for it again."""
    yield _check(endpoint, judge) if endpoint.has_logprobs else without_logprobs(EVICTION)


def _check(endpoint: Endpoint, judge: RoundingJudge) -> Finding:
    marks = _marks(endpoint.cache_tokens)
    # Asking after a conversation makes it recent again, so there is one for each time of asking.
    nonces = [new_nonce() for _ in marks]
    firsts = [endpoint.ask(CLOSED_TWICE, nonce) for nonce in nonces]
    filler = _Filler(endpoint)
    for mark, nonce, first in zip(marks, nonces, firsts, strict=True):
        reached = filler.fill_to(mark)
        again = endpoint.ask(CLOSED_TWICE, nonce)
        figures = {"filler_tokens": filler.tokens, "restored_tokens": again.computed_tokens}
        if again.computed_tokens > LOOSE_END_TOKENS:
            finding = judge.same(EVICTION, [(first, again)])
            detail = f"{again.computed_tokens} tokens restored after {filler.tokens:,} of filler; {finding.detail}"
            return replace(finding, detail=detail, figures=finding.figures | figures)
        if not reached:
            break
    cache = f" in a cache of {endpoint.cache_tokens:,}" if endpoint.cache_tokens else ""
    detail = f"{filler.tokens:,} tokens of filler, in {filler.spent_s:.0f} s, evicted nothing{cache}. {_ADVICE}"
    return Finding(EVICTION, "not shown", detail, {"filler_tokens": filler.tokens})


def _marks(cache_tokens: int | None) -> list[int]:
    """After how many tokens of filler to ask again."""
    if cache_tokens:
        return [cache_tokens, 2 * cache_tokens]
    return [MOST_FILLER_TOKENS >> halvings for halvings in range(10, -1, -1)]


class _Filler:
    def __init__(self, endpoint: Endpoint) -> None:
        self.tokens = 0
        self._endpoint = endpoint
        self._started_s = time.monotonic()
        self._words = 40
        limits = filter(None, [endpoint.cache_tokens, endpoint.window_tokens])
        self._size_tokens = min([_FILLER_TOKENS, *(limit // 2 for limit in limits)])

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._started_s

    def fill_to(self, mark: int) -> bool:
        """False if the effort is spent first, or at this pace clearly would be."""
        while self.tokens < mark:
            spent_s = self.spent_s
            is_hopeless = spent_s > MOST_FILLER_S / 10 and spent_s * mark > 2 * MOST_FILLER_S * self.tokens
            if spent_s > MOST_FILLER_S or self.tokens >= MOST_FILLER_TOKENS or is_hopeless:
                return False
            answer = self._endpoint.ask(Dialogue([record(new_nonce(), self._words)]))
            self.tokens += max(answer.computed_tokens, self._words)
            self._words = max(1, self._words * self._size_tokens // max(answer.prompt_tokens, self._words))
        return True
