"""An upstream whose cache cannot be edited."""

import itertools
from functools import partial

import pytest

from akv.agent.language import PolicyError, parse_policy
from akv.prompt import Renderer
from akv.system.api import Chat
from akv.system.contract import ModelError, Operation, Request, Sampling, UnsupportedError
from tests.support.engines import Multiples, collect, said, submit
from tests.support.replica import Literal, Replica
from tests.support.tiny import tiny_tokenizer

TOKENS = list(range(10, 24))


def ask(worker, tokens=TOKENS, operations=(), salt="", guide=None, conversation="one"):
    sampling = Sampling(temperature=0, max_tokens=5, top_logprobs=0)
    return collect(submit(worker, Request(tokens, operations, sampling, salt, guide, conversation)))


def assert_right(updates):
    state = Literal()
    rows = [state.append(TOKENS), *(state.append([token]) for token in said(updates)[:-1])]
    assert [update.logprob for update in updates] == [row[each] for row, each in zip(rows, said(updates), strict=True)]


@pytest.mark.parametrize(
    ("refusals", "reason"),
    [([None], "the upstream lacks AKV's connector"), (["it uses ALiBi"], "it uses ALiBi"), ([None, "LoRA"], "LoRA")],
)
def test_it_says_why_answers_plain_prompts_and_refuses_operations(start, refusals, reason):
    worker = start(*(refusal and Replica(refusal=refusal) for refusal in refusals))
    assert worker.traits.description.endswith(f"window 2,048; no operations, so auto rebuilds its view: {reason}")
    assert (worker.traits.operations, worker.stats().resident_tokens) == ("refused", 0)
    assert_right(ask(worker))
    with pytest.raises(UnsupportedError, match="cannot drop or reposition"):
        ask(worker, operations=[Operation(5, ((1, 3),))])


@pytest.mark.parametrize("numbers", [(), (7, 1, 3)], ids=["free", "guided"])
def test_the_counters_are_vllms_own_for_the_prompt_and_salts_share_nothing(start, numbers):
    def counted(tokens, salt):
        updates = ask(worker, tokens, salt=salt, guide=Multiples(*numbers) if numbers else None)
        usage = updates[-1].usage
        assert usage.history_tokens == usage.active_tokens == len(tokens)
        assert usage.reused_active_tokens == usage.cached_tokens
        return usage.cached_tokens, usage.computed_tokens

    worker = start(None)
    assert counted(TOKENS, "akv-\ud800") == (0, 14)
    assert counted([*TOKENS[:13], 1, 2, 3], "akv-\ud800") == (12, 4)
    assert counted(TOKENS, "") == counted(TOKENS, "other") == (0, 14)


def test_a_death_in_mid_reply_changes_no_token_and_claims_no_cache(fake, start):
    def before_token(_):
        if next(clock) == 2:
            raise ConnectionError

    worker, clock = start(None), itertools.count()
    fake.before_token = before_token
    assert_right(updates := ask(worker))
    assert (len(updates), updates[-1].usage.cached_tokens) == (5, 0)


def test_a_conversation_stays_on_one_rank_and_all_are_used(fake, start):
    worker = start(None, None, None, are_ranks=True)
    for wanted in 0, 12:
        for number in range(12):
            name = f"agent {number**5}"
            assert ask(worker, salt=name, conversation=name)[-1].usage.cached_tokens == wanted
    assert {prefix[0] for prefix in fake.prefixes} == {0, 1, 2}


def test_another_model_or_a_router_that_loses_the_salt_stops_the_start(start):
    start(None, spell=lambda token: bytes([token]))
    with pytest.raises(ModelError, match="it serves maker/model, whose tokenizer"):
        start(None, spell=lambda token: bytes([token + 1]))
    with pytest.raises(ModelError, match="it serves maker/other, whose config"):
        start(Replica(refusal="LoRA", config="other", model="maker/other"))
    with pytest.raises(ModelError, match="does not heed cache_salt"):
        start(None, loses=["cache_salt"])
    with pytest.raises(ModelError, match="its cache does not heed cache_salt"):
        start(None, salts=False)


def test_a_policy_that_needs_operations_stops_the_start(start):
    chat = partial(Chat, "tiny", Renderer(tiny_tokenizer()), start(None))
    assert chat(policy=parse_policy("auto")).window == 2048
    with pytest.raises(PolicyError, match=r"only auto and full .* with maker/model; .* lacks AKV's connector"):
        chat(policy=parse_policy("rolling:keep=8"))
