"""Whether the usage counters say what happened."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from akv.checks.server.endpoint import LOOSE_END_TOKENS, Endpoint, Observation
from akv.checks.server.findings import Finding, RoundingJudge, require
from akv.checks.server.histories import RECORD_WORDS, TEXTS, WHOLE, Dialogue, new_nonce, record

_REUSE = ("cached_tokens", "repos_tokens", "drop_skipped_tokens")
_GAPS = (0, 2, 5)


def check_counters(endpoint: Endpoint) -> Iterator[Finding]:
    """Call it last: it goes over every answer so far."""
    nonce, moving = new_nonce(), Dialogue(TEXTS, {4: [0]}, [4])
    histories = Dialogue(TEXTS[:-2]), WHOLE, WHOLE, moving, moving
    cold, _, warm, moved, again = (endpoint.ask(history, nonce) for history in histories)
    # A hybrid may have no checkpoint between the end of the turn before and the operation.
    most_tokens = LOOSE_END_TOKENS + (warm.prompt_tokens - cold.prompt_tokens) * endpoint.is_hybrid
    # A hybrid's first checkpoint after the drop is the one that `moved` leaves, so that request still reads the record.
    skipping = again if endpoint.is_hybrid else moved
    expectations = {
        "a new conversation was not computed": cold.computed_tokens >= 2 * RECORD_WORDS,
        "a repeated request was not cached": warm.resident_tokens - warm.moved_tokens >= 2 * RECORD_WORDS,
        "a drop changed prompt_tokens, which counts the whole history": moved.prompt_tokens == warm.prompt_tokens,
        "a dropped record was not skipped": skipping.skipped_tokens >= warm.skipped_tokens + RECORD_WORDS,
        "a new reposition moved no resident record": moved.moved_tokens >= RECORD_WORDS,
        "a drop and a reposition made the server compute again": moved.computed_tokens <= most_tokens,
        "a reposition that the server had seen moved tokens again": again.moved_tokens == 0,
    }
    faults = (fault for fault, holds in expectations.items() if not holds)
    summary = (
        f"a late drop skipped {moved.skipped_tokens}, moved {moved.moved_tokens}, computed {moved.computed_tokens}"
    )
    yield require("the counters follow the operations", faults, summary)
    yield require("the counters add up", _wrong_sums(endpoint.answers), f"in all {len(endpoint.answers)} replies")


def _wrong_sums(answers: Sequence[Observation]) -> Iterator[str]:
    if unseen := [name for name in _REUSE if not any(name in answer.counters for answer in answers)]:
        yield f"no reply has prompt_tokens_details.{unseen[0]}"
    for answer in answers:
        counters = answer.counters
        # AKV 0.2.0 has only the first three counters.
        if (
            min(counters.values(), default=0) < 0
            or answer.computed_tokens < 0
            or counters.get("computed_tokens", answer.computed_tokens) != answer.computed_tokens
            or counters.get("history_tokens", answer.prompt_tokens) != answer.prompt_tokens
            or counters.get("active_tokens", 0) > answer.prompt_tokens - answer.skipped_tokens
        ):
            yield f"prompt_tokens is {answer.prompt_tokens}, with {dict(counters)}"


@dataclass(frozen=True, slots=True)
class _LifecycleStep:
    step: str
    sent_tokens: int
    new_tokens: int
    resident_tokens: int
    skipped_tokens: int
    computed_tokens: int
    restored_tokens: int  # computed, though they had been sent before


def check_lifecycle(endpoint: Endpoint, judge: RoundingJudge) -> Iterator[Finding]:
    """Load A, load B and drop A, idle, reuse A: what the wire check sends, seen from the server's side."""
    last_answers = []
    for gap in _GAPS:
        nonce, steps, sent_before = new_nonce(), [], 0
        for name, history in _requests(gap):
            answer = endpoint.ask(history, nonce)
            sent, computed = answer.prompt_tokens, answer.computed_tokens
            new = sent - sent_before
            restored = max(0, computed - new)
            steps.append(
                _LifecycleStep(name, sent, new, answer.resident_tokens, answer.skipped_tokens, computed, restored)
            )
            sent_before = sent
        last_answers.append((answer, endpoint.ask(history)))
        finding = require(
            f"lifecycle, idle for {gap}", _faults(steps), "B stayed resident, A was skipped, and A again was computed"
        )
        yield replace(finding, figures={"gap": gap, "steps": [asdict(step) for step in steps]})
    yield judge.same("lifecycle ends as a cold run does", last_answers)


def _requests(gap: int) -> Iterator[tuple[str, Dialogue]]:
    history = Dialogue([record("A")])
    yield "load A", history
    history = history.then(record("B"), drop=[0])
    yield "load B, drop A", history
    for turn in range(gap):
        history = history.then(f"Wait {turn}.")
        yield "idle", history
    yield "reuse A", history.then(record("A"), drop=[2])


def _faults(steps: list[_LifecycleStep]) -> Iterator[str]:
    for number, step in enumerate(steps):
        if step.restored_tokens > LOOSE_END_TOKENS:
            yield f"{step.step}: {step.restored_tokens} tokens were computed a second time"
        if number >= 1 and step.resident_tokens < RECORD_WORDS:
            yield f"{step.step}: only {step.resident_tokens} tokens were resident, fewer than a record has"
        # The nonce's exchange may be skipped from the start, so the dropped record must come on top of it.
        if number >= 2 and step.skipped_tokens < steps[0].skipped_tokens + RECORD_WORDS:
            yield f"{step.step}: only {step.skipped_tokens} tokens were skipped, so A was not"
        if step.step != "idle" and step.computed_tokens < RECORD_WORDS:
            yield f"{step.step}: only {step.computed_tokens} tokens were computed, though a record is new at this place"
