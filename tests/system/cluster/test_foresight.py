"""Turns that go without a probe, beside the same turns with one."""

import numpy as np
import pytest

from akv.system.cache import Operation
from akv.system.cluster import foresight
from akv.system.contract import Request, Sampling
from tests.support.engines import collect, said, submit
from tests.support.replica import Replica


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(foresight, "PROBE_EVERY_S", 1e9)
    monkeypatch.setattr(foresight, "WARY_S", 1e9)


def turn(fake, engine, tokens, operations=(), conversation="one", max_tokens=4):
    """Its reply and usage, and the kinds of message that it took."""
    fake.bodies.clear()
    sampling = Sampling(temperature=0, max_tokens=max_tokens)
    updates = collect(submit(engine, Request(tokens, operations, sampling, conversation=conversation)))
    kinds = [min(body["kv_transfer_params"]["akv"]) for body in fake.bodies]
    return said(updates), updates[0].usage, kinds


def warmed(fake, engine):
    """A history whose next turn can be foreseen."""
    tokens = [7, 8, 9]
    for _ in range(2):
        tokens = [*tokens, *turn(fake, engine, tokens)[0], 5]
    return tokens


def test_a_conversation_has_the_same_replies_and_counters_with_fewer_probes(fake, start):
    def converse(is_foreseen):
        engine, random = start(Replica()), np.random.default_rng(0)
        tokens, operations, turns = [7, 8, 9], [], []
        for number in range(30):
            name, length = "one" if is_foreseen else str(number), int(random.integers(1, 5))
            turns.append(turn(fake, engine, tokens, operations, name, length))
            tokens = [*tokens, *turns[-1][0][: random.integers(1, 6)], *random.integers(3, 9, size=2).tolist()]
            if random.random() < 0.3:
                operations = [*operations, Operation(len(tokens) - number % 2, ((number, number + 1),), True)]
        return [each[:2] for each in turns], sum(each[2] == ["plan"] for each in turns), len(operations)

    (foreseen, unprobed, operations), (probed, none, _) = converse(True), converse(False)
    assert foreseen == probed
    assert (unprobed, none) == (30 - 2 - operations, 0)
    assert any(usage.miss for _, usage in foreseen)


@pytest.mark.parametrize("change", ["restarted", "another server went on"])
def test_a_wrong_guess_costs_one_plan_and_then_the_server_asks_for_a_while(fake, start, change):
    engine = start(replica := Replica())
    tokens = [*warmed(fake, engine), 6, 6]
    if change == "restarted":
        replica.restart()
    else:
        turn(fake, engine, tokens[:-1], conversation="as if elsewhere", max_tokens=1)
    before = replica.computed_tokens
    reply, usage, kinds = turn(fake, engine, tokens)
    assert kinds == ["plan", "probe", "plan"]
    assert usage.computed_tokens == replica.computed_tokens - before == (len(tokens) if change == "restarted" else 1)
    assert turn(fake, engine, [*tokens, *reply, 5])[2] == ["probe", "plan"]


def test_a_history_that_changed_is_asked_about(fake, start):
    engine = start(Replica())
    assert turn(fake, engine, [1, *warmed(fake, engine)[1:]])[2] == ["probe", "plan"]
