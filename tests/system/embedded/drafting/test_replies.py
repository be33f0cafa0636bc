"""Whole replies, with drafts and without."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from akv.system.cache import STATES_OF_A_REQUEST, Cache
from akv.system.contract import Operation, Request, Sampling
from akv.system.embedded.drafting import Sources
from akv.system.embedded.loop import Loop
from akv.system.embedded.scheduler import Scheduler
from akv.system.model.load import load_engine
from tests.support.engines import Multiples, said
from tests.support.exactness import assert_exact, request_for, run_together, step
from tests.support.families import HYBRID
from tests.support.tiny import save_tiny_model, tiny_model

PROMPT = np.random.default_rng(0).integers(3, 259, size=40).tolist()
DROP = [Operation(30, ((5, 17),), True)]
# Torch rounds the end of a tensor otherwise than its whole vectors, so the widths outside the mixers leave no such end.
# The native step does not know SiLU by this name.
IN_MODULES = {"hidden_size": 64, "intermediate_size": 64, "hidden_act": "swish"}
MODELS = {"dense": {}, "hybrid": HYBRID["qwen3.5 moe"], "hybrid in modules": HYBRID["qwen3.5"] | IN_MODULES}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    settings = MODELS[request.param]
    return tiny_model(**settings), str(save_tiny_model(tmp_path_factory.mktemp("model"), **settings))


@pytest.fixture(scope="module", params=["bfloat16", "float32"])  # the second hides no small difference
def rounding(request, saved):
    return load_engine(saved[1], device="cpu", dtype=request.param, cache_tokens=512, threads=1)


def fresh(engine, cache_tokens=512, **scheduling):
    """With the pace held still, so that the steps do not depend on the clock."""
    states = engine.scheduler.cache.state_slots
    scheduler = Scheduler(Cache(cache_tokens + STATES_OF_A_REQUEST * states, state_slots=states), **scheduling)
    scheduler.pace.record = lambda *_: None
    return replace(engine, scheduler=scheduler, sources=Sources())


def hinted(request, reply):
    """The conversation has once held this very reply, but for two of its tokens."""
    hint = [token + (place in (14, 29)) for place, token in enumerate(reply)]
    return replace(request, left_out=[*request.tokens, *hint])


class Evens(Multiples):
    def accepts(self, token):
        return token % 2 == 0 and token < 250


@pytest.mark.parametrize(
    ("settings", "steering"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": ((7, 2.0),)}, {}),
        ({"temperature": 1.5}, {}),
        ({"top_k": 20, "top_p": 0.9, "presence_penalty": 1.0}, {"guide": lambda: Multiples(2, 3, 5)}),
        ({}, {"guard": lambda: Evens(2)}),
    ],
    ids=["greedy", "penalised", "seeded", "guided", "guarded"],
)
def test_a_reply_and_its_log_probabilities_are_the_same_to_the_bit(rounding, settings, steering):
    def request():
        sampling = Sampling(seed=1, max_tokens=40, ignore_eos=True, top_logprobs=3, **settings)
        return Request(PROMPT, DROP, sampling, **{name: make() for name, make in steering.items()})

    [plain] = run_together(replace(fresh(rounding), sources=None), [request()])
    [drafted] = run_together(engine := fresh(rounding), [asked := hinted(request(), said(plain))])
    assert drafted == plain
    assert 10 < engine.scheduler.accepted_tokens < engine.scheduler.drafted_tokens
    if steerer := asked.guide or asked.guard:
        assert steerer.chosen == said(plain)


def test_a_stop_token_ends_the_reply_within_a_draft(rounding):
    request = Request(PROMPT, DROP, Sampling(seed=1, max_tokens=40))
    [plain] = run_together(replace(fresh(rounding), stop_tokens=frozenset()), [request])
    reply = said(plain)
    engine = replace(fresh(rounding), stop_tokens=frozenset([reply[6]]))
    [updates] = run_together(engine, [hinted(request, reply)])
    assert (said(updates), updates[-1].finish_reason) == (reply[:7], "stop")
    assert engine.scheduler.accepted_tokens == 5


def test_paused_replies_and_their_next_turns_are_exact_and_no_wrong_entry_is_kept(saved):
    model, engine = saved[0], load_engine(saved[1], device="cpu", dtype="float32", cache_tokens=512, threads=1)
    requests = [request_for([first, *PROMPT], DROP, 36) for first in (3, 4)]
    replies = [said(updates) for updates in run_together(fresh(engine), requests)]
    tight = fresh(engine, 110 + STATES_OF_A_REQUEST * engine.scheduler.cache.state_slots, output_allowance_tokens=4)
    requests = list(map(hinted, requests, replies))
    for request, updates in zip(requests, run_together(tight, requests), strict=True):
        assert_exact(model, request, updates)
    assert tight.scheduler.accepted_tokens > 10
    assert tight.scheduler.pauses

    run_together(roomy := fresh(engine), requests[:1])
    assert roomy.scheduler.accepted_tokens < roomy.scheduler.drafted_tokens
    right = request_for([*requests[0].tokens, *replies[0], 9], DROP)
    wrong = request_for([*requests[0].left_out[:60], 9], DROP)  # it goes on as the rejected draft did
    since_shared = 20 if roomy.scheduler.cache.state_slots else 6  # a hybrid goes back to the end of the prompt
    for request, computed_tokens in ((right, 2), (wrong, since_shared)):
        [updates] = run_together(roomy, [request])
        assert_exact(model, request, updates)
        assert updates[0].usage.computed_tokens == computed_tokens


CHAIN = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.5, 0.4, 0.1]])


def markov_engine():
    def forward(tokens, positions, layout, wanted_rows):
        return np.log(CHAIN[tokens[wanted_rows]]).astype(np.float32)

    return fresh(Loop(forward, Scheduler(Cache(8)), 10**6, 3, frozenset(), "a chain"), 8192)


def test_sampled_replies_keep_their_distribution():
    engine = markov_engine()
    sequence = engine.prepare(Request([0, 0, 1, 2] * 20, sampling=Sampling(seed=0, max_tokens=6000)))
    engine.add(sequence)
    while engine.busy:
        engine.step()
    reply = sequence.generation.reply
    pairs = Counter(pairwise(reply))
    counts = np.array([[pairs[a, b] for b in range(3)] for a in range(3)])
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), CHAIN, atol=0.035)
    assert 500 < engine.scheduler.accepted_tokens < engine.scheduler.drafted_tokens - 500


def test_a_guide_that_fails_within_a_draft_ends_the_reply_after_its_good_tokens():
    def advance(_):
        if len(sequence.generation.reply) == 4:
            raise OverflowError

    engine, guide = markov_engine(), SimpleNamespace(allowed=lambda: np.array([True]), advance=advance)
    engine.add(sequence := engine.prepare(Request([0] * 80, guide=guide)))
    outcomes = {sequence: []}
    step(engine, outcomes), step(engine, outcomes)
    *updates, error = outcomes[sequence]
    assert (said(updates), type(error), engine.busy) == ([0] * 4, OverflowError, False)


def test_a_token_that_the_model_lacks_is_never_drafted():
    engine, sampling = markov_engine(), Sampling(0, max_tokens=5)
    [updates] = run_together(engine, [Request([1, 2, 0], sampling=sampling, left_out=[1, 2, 0, 0, 77] * 9)])
    assert said(updates) == [0] * 5
