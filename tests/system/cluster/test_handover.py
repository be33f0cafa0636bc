"""Separate prefill and decode, as far as it needs no vLLM."""

from dataclasses import replace

import pytest

from akv.system.cache import History
from akv.system.cluster.handover import PREFILLED, Leases, objection
from akv.system.cluster.planning import reply_plan
from akv.system.cluster.protocol import Segments
from akv.system.contract import Request, Sampling, UnavailableError
from tests.support.engines import collect, said, submit
from tests.support.replica import Replica
from tests.support.schedules import spell

TOKENS, OPERATIONS = spell("A B C D, drop C, E F, drop A, reposition, G")
REQUEST = Request(TOKENS, OPERATIONS, Sampling(temperature=0, max_tokens=4))


def test_messages_pass_a_router_that_overwrites_them_and_the_pair_has_the_smaller_sizes(fake, start):
    wanted = said(collect(submit(start(), REQUEST)))
    worker = start(decoder=Replica(window_tokens=99, cache_tokens=88, store_tokens=1))
    assert "separate prefill and decode" in worker.traits.description
    assert (worker.traits.window, worker.traits.capacity_tokens) == (99, 88)
    assert said(collect(submit(worker, REQUEST))) == wanted
    assert not any("kv_transfer_params" in body for body in fake.bodies)


@pytest.mark.parametrize(("settings", "reason"), [({"identity": "other"}, "differ"), ({"refusal": "LoRA"}, "LoRA")])
def test_an_unfit_decode_worker_means_no_operations_or_if_it_comes_later_no_answer(fake, start, settings, reason):
    traits = start(decoder=Replica(**settings)).traits
    assert (traits.operations, reason in traits.description) == ("refused", True)
    worker = start(decoder=Replica())
    fake.decoder = Replica(**settings)
    with pytest.raises(UnavailableError):
        collect(submit(worker, REQUEST))


def test_a_decode_worker_answers_only_what_a_prefill_worker_has_vouched_for():
    history, handshake = History(TOKENS, OPERATIONS), Replica().handshake
    plan = reply_plan(history, Segments(history), handshake.identity, 4)
    params = {PREFILLED: plan.salt, "do_remote_prefill": True, "remote_block_ids": [[1]]}
    given = {"decoder": handshake, "prompt": plan.prompt().tolist(), "salt": plan.salt, "params": params}
    assert objection(plan, **given) is None
    changes = [{"params": params | {name: None}} for name in params]
    changes += [{"decoder": replace(handshake, **each)} for each in ({"identity": "other"}, {"refusal": "LoRA"})]
    changes += [{"prompt": given["prompt"][::-1]}, {"salt": "other", "params": params | {PREFILLED: "other"}}]
    assert all(objection(plan, **given | change) for change in changes)


def test_a_lease_lasts_while_steps_come_and_is_not_revived_after_a_stall():
    leases = Leases(30)
    leases.ends["one"] = leases.grant(0)
    for now in range(0, 100, 4):
        leases.renew(now)
    assert leases.holds("one", 100)
    leases.renew(112)  # vLLM's own may have ended at 111: the last heartbeat was at 91 or later
    assert not leases.holds("one", 112)
