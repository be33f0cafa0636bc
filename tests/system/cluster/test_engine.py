"""The engine's contract over HTTP, against an upstream that evicts, dies and is badly set up."""

import asyncio
import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from akv.system.cluster import enforcing
from akv.system.cluster import engine as worker_module
from akv.system.cluster.upstream import Upstream
from akv.system.contract import ModelError, Request, Sampling, TooLongError, UnavailableError, UnsupportedError
from tests.support.blindness import expect
from tests.support.engines import Multiples, collect, said, submit
from tests.support.replica import Literal, Replica
from tests.support.schedules import conversations, execute, spell

TOKENS, OPERATIONS = spell("A B C D, drop C, E F, drop A, reposition, G")


def ask(worker, tokens=TOKENS, operations=OPERATIONS, guide=None, conversation="one", **sampling):
    sampling = Sampling(**{"temperature": 0, "max_tokens": 6} | sampling)
    return collect(submit(worker, Request(tokens, operations, sampling, "", guide, conversation)))


def literal_rows(reply, tokens=TOKENS, operations=OPERATIONS):
    def rows_of(operations):
        state = Literal()
        return [execute(state, tokens, operations), *(state.append([token]) for token in reply[:-1])]

    return expect(rows_of, operations, tolerance=1e-9)


def is_plan(body):
    return "plan" in body["kv_transfer_params"]["akv"]


async def is_healthy(url):
    upstream = Upstream(url)
    try:
        return await upstream.is_healthy()
    finally:
        await upstream.close()


def die_at(fake, *moments):
    """Every replica loses its store and its connection, before these tokens, counted over all requests."""
    clock = itertools.count()

    def before_token(_):
        if next(clock) in moments:
            for replica in fake.replicas:
                replica.restart()
            raise ConnectionError

    fake.before_token = before_token


def test_no_death_and_no_eviction_changes_an_answer(fake, start):
    worker = start(Replica(store_tokens=32))

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(conversations(most_requests=3, longest_message=5), st.sets(st.integers(0, 25), max_size=4))
    def check(requests, moments):
        die_at(fake, *moments)
        for tokens, operations in requests:
            try:
                updates = ask(worker, tokens, operations, max_tokens=3, top_logprobs=0)
            except TooLongError:
                assert len(tokens) + 3 > 32
                continue
            rows = literal_rows(said(updates), tokens, operations)
            assert [(update.token, update.logprob) for update in updates] == [(row.argmax(), row.max()) for row in rows]

    check()


def test_an_entry_evicted_between_the_probe_and_the_plan_costs_a_restoration(fake, start):
    worker = start()
    wanted, store = said(ask(worker)), fake.replicas[0].ledger.store
    evictions = iter([np.arange(store.resident_tokens)])
    fake.before_request = lambda body: is_plan(body) and store.forget(next(evictions, np.arange(0)))
    updates = ask(worker)
    assert (said(updates), updates[0].usage.computed_tokens, updates[0].usage.miss.reason) == (wanted, 7, "evicted")
    assert worker.stats().restorations == 1


def test_a_warm_turn_is_a_probe_and_a_plan_and_finds_the_last_reply_stored(fake, start):
    worker = start()
    reply = said(ask(worker))
    fake.bodies.clear()
    usage = ask(worker, [*TOKENS, *reply, 7, 8])[0].usage
    assert [is_plan(body) for body in fake.bodies] == [False, True]
    assert (usage.computed_tokens, usage.cached_tokens, usage.drop_skipped_tokens) == (3, 10, 2)
    assert worker.stats().resident_tokens >= len(TOKENS) + 5


def test_a_warm_turn_does_not_ask_about_what_was_dropped_long_ago_and_a_fork_does(fake, start):
    worker = start()
    text = ", ".join(["A", *(f"{new}, drop {old}, reposition" for old, new in itertools.pairwise("ABCDEFGHI")), "J"])
    ask(worker, *spell(text))
    fake.bodies.clear()
    ask(worker, *spell(f"{text}, drop I, reposition, K"))
    assert [
        len(body["kv_transfer_params"]["akv"]["probe"]["segments"]) for body in fake.bodies if not is_plan(body)
    ] == [4]
    assert ask(worker, *spell(text.replace("E, drop D", "E X, drop D")))[0].usage.computed_tokens == 6


@pytest.mark.parametrize("numbers", [(), (1, 2, 1, 999, 3)])
def test_a_seed_gives_one_reply_however_often_the_replica_dies(fake, start, numbers):
    def sample(seed, **fields):
        guide = Multiples(*numbers) if numbers else None
        return said(ask(worker, guide=guide, temperature=1.5, seed=seed, max_tokens=12, **fields))

    worker = start()
    wanted = sample(-1)
    assert sample(-1, top_logprobs=1) == wanted != sample(2**64 - 2)
    die_at(fake, 3, 11, 14, 22)
    assert sample(-1) == wanted


def test_a_seeded_reply_goes_on_from_what_was_sent_if_the_next_replica_draws_otherwise(fake, start):
    worker = start()
    die_at(fake, 6)
    salts = itertools.count()
    fake.before_request = lambda body: body.update(seed=next(salts))
    updates = ask(worker, temperature=2, seed=1, max_tokens=8, top_logprobs=0)
    rows = literal_rows(said(updates))
    assert [update.logprob for update in updates] == [
        row[token] for row, token in zip(rows, said(updates), strict=True)
    ]
    assert len(updates) == 8


def test_sampling_is_sent_within_what_vllm_takes_and_leaves_nothing_to_the_models_defaults(fake, start):
    worker = start()
    ask(worker, max_tokens=1, temperature=0.5, top_p=0.25, top_k=2**40)
    sent = {name: fake.bodies[-1][name] for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
    assert sent == {"temperature": 0.5, "top_p": 0.25, "top_k": 2**31 - 1, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"window_tokens": 10}, TooLongError),
        ({"store_tokens": 10}, TooLongError),
        ({"cache_tokens": 10}, TooLongError),
        ({"sliding_windows": (4,)}, UnsupportedError),
    ],
)
def test_what_cannot_be_run_is_refused_before_the_upstream_hears_of_it(fake, start, settings, error):
    with pytest.raises(error):
        ask(start(Replica(**settings)))
    assert not fake.bodies


def test_a_segment_that_fills_the_window_is_too_long_since_vllm_would_refuse_it(start):
    with pytest.raises(TooLongError):
        ask(start(Replica(window_tokens=4)), *spell("A B C D, drop A B C, reposition, E"), max_tokens=1)


def test_cancelling_aborts_the_upstreams_request(fake, start):
    worker, heard = start(), threading.Event()
    fake.before_token = lambda number: time.sleep(0.05 * (number > 2))
    cancel = worker.submit(Request(TOKENS, OPERATIONS), lambda update: heard.set())
    assert heard.wait(60)
    assert (worker.stats().running, worker.stats().waiting) == (1, 0)
    cancel()
    assert fake.aborted.wait(60)
    deadline_s = time.monotonic() + 60
    while worker.stats().running and time.monotonic() < deadline_s:  # the upstream may hear of it first
        time.sleep(0.01)
    assert worker.stats().running == 0


@pytest.mark.parametrize("are_ranks", [False, True])
def test_each_conversation_stays_on_one_replica_or_rank_and_all_are_used(fake, start, are_ranks):
    worker = start(Replica(), Replica(), Replica(), are_ranks=are_ranks)
    assert "3 replicas seen" in worker.traits.description
    for wanted in 3, 1:
        for number in range(12):
            updates = ask(worker, [number + 1, 2, 3], (), conversation=f"agent {number**5}", max_tokens=1)
            assert updates[0].usage.computed_tokens == wanted
    assert all(replica.computed_tokens > 2 for replica in fake.replicas)


BAD_REPLICAS = [
    (None, "the connector is missing"),
    ({"config": "other", "model": "maker/other"}, "it serves maker/other"),
    ({"identity": "other"}, "differ in weights"),
    ({"failure_policy": "recompute"}, "kv_load_failure_policy is recompute"),
    ({"refusal": "it uses ALiBi"}, "since it uses ALiBi"),
]


@pytest.mark.parametrize(("settings", "reason"), BAD_REPLICAS)
def test_one_unfit_replica_stops_the_start_or_if_it_comes_later_answers_nothing(fake, start, caplog, settings, reason):
    bad = settings and Replica(**settings)
    with pytest.raises(ModelError, match=reason):
        start(Replica(), Replica(), bad)
    worker = start()
    fake.replicas = [bad]
    with pytest.raises(UnavailableError):
        ask(worker)
    assert reason in caplog.text


def test_a_dead_replica_does_not_stop_the_start_unless_all_are(fake, start):
    assert "2 replicas seen" in start("dead", Replica(), "dead", Replica()).traits.description
    assert asyncio.run(is_healthy(fake.url))
    with pytest.raises(ModelError, match="it answered 502"):
        start("dead")


def test_a_router_that_fails_over_after_the_probe_to_a_plain_vllm_costs_a_retry_and_no_wrong_token(fake, start):
    worker = start()
    wanted, good = said(ask(worker)), fake.replicas[0]
    order = iter([good, None])
    fake.before_request = lambda _: setattr(fake, "replicas", [next(order, good)])
    assert said(ask(worker)) == wanted


def test_an_upstream_that_is_down_is_unavailable_until_it_comes_back(fake, start, monkeypatch):
    def wait_until_reachable(wanted):
        while worker.stats().reachable != wanted:
            time.sleep(0.01)

    monkeypatch.setattr(worker_module, "HEARTBEAT_S", 0.01)
    worker = start()
    wanted = said(ask(worker))
    fake.is_down = True
    with pytest.raises(UnavailableError):
        ask(worker)
    wait_until_reachable(False)
    assert worker.alive
    fake.is_down = False
    wait_until_reachable(True)
    assert said(ask(worker)) == wanted


@pytest.mark.parametrize("presence", [0, 1.5])
def test_penalties_give_one_reply_however_often_the_replica_dies(fake, start, presence):
    worker = start()
    fields = {"frequency_penalty": 0.5, "presence_penalty": presence, "repetition_penalty": 1.2, "max_tokens": 40}
    fields["logit_bias"] = tuple((token, 30.0) for token in range(200, 208))
    whole = said(ask(worker, **fields))
    die_at(fake, 12, 30)
    assert said(ask(worker, **fields)) == whole


@pytest.mark.parametrize("replica", [Replica, lambda: None], ids=["connector", "none"])
def test_a_vllm_that_drafts_is_sent_no_biases_and_still_enforces(start, monkeypatch, replica):
    monkeypatch.setattr(enforcing, "MOST_LISTED", 100)
    wanted = said(ask(start(replica()), operations=(), guide=Multiples(2)))
    worker = start(replica(), drafts=True)
    assert said(ask(worker, operations=(), guide=Multiples(2))) == wanted
    for name, value in {"min_p": 0.1, "logit_bias": ((1, 2.0),), "frequency_penalty": 1, "presence_penalty": 1}.items():
        with pytest.raises(UnsupportedError, match=f"{name} .* speculative"):
            ask(worker, operations=(), **{name: value})
