"""The check at start: what it can tell, on the reference, and what follows when it fails."""

import asyncio
from dataclasses import replace

import pytest

from akv.system.cluster import proof
from akv.system.cluster.connector.settings import TESTED_VLLM
from akv.system.contract import ModelError, UnsupportedError
from tests.support.exactness import reference
from tests.support.families import FAMILIES, HYBRID
from tests.support.replica import Replica
from tests.support.tiny import tiny_model

FAULTS = {
    "none": lambda operation: operation,
    "no drop": lambda operation: replace(operation, drop=()),
    "no reposition": lambda operation: replace(operation, reposition=False),
    "one token is left": lambda operation: replace(operation, drop=tuple((a + 1, b) for a, b in operation.drop)),
}
MODELS = {"llama": {}, "sinks": FAMILIES["gpt-oss"], "hybrid": HYBRID["qwen3.5"]}


def failure_of(model, fault, takes_gaps=True):
    async def ask(tokens, operations):
        if not (takes_gaps or all(operation.reposition for operation in operations)):
            raise UnsupportedError
        values, tokens = reference(model, tuple(tokens), tuple(map(fault, operations)), ())[0].topk(20)
        return dict(zip(tokens.tolist(), values.tolist(), strict=True))

    return asyncio.run(proof.failure(ask, counts_runs=model.config.model_type != "llama"))


@pytest.mark.parametrize("name", MODELS)
def test_right_operations_pass_and_one_that_is_left_out_fails(monkeypatch, name):
    model = tiny_model(**MODELS[name])
    assert failure_of(model, FAULTS["none"]) is failure_of(model, FAULTS["none"], takes_gaps=False) is None
    monkeypatch.setattr(proof, "_ROUNDS", 1)
    assert "drop" in failure_of(model, FAULTS["no drop"])
    assert failure_of(model, FAULTS["no reposition"])


def test_on_plain_attention_a_drop_that_misses_one_token_fails():
    assert "wrong answer" in failure_of(tiny_model(), FAULTS["one token is left"])


class Unturning(Replica):
    def restart(self):
        super().restart()
        load = self.ledger.load
        self.ledger.load = lambda *given: (copy := load(*given))._replace(turns=0 * copy.turns)


def test_a_connector_that_fails_it_is_not_used_and_one_among_good_ones_stops_the_start(start, caplog, monkeypatch):
    monkeypatch.setattr(proof, "_ROUNDS", 1)
    assert start(Replica(), proves=True).traits.operations == "copied"
    traits = start(Unturning(), proves=True).traits
    assert traits.operations == "refused"
    assert "a trial reposition" in traits.description
    assert "Operations are refused" in caplog.text
    with pytest.raises(ModelError, match="on some of its replicas, a trial reposition"):
        start(Replica(), Unturning(), proves=True)


def test_a_version_that_was_not_tested_is_named_so(start, caplog):
    assert "not tested" not in start(Replica(vllm_version=f"{TESTED_VLLM}+cpu")).traits.description + caplog.text
    assert "not tested" in start(Replica(vllm_version=f"{TESTED_VLLM}rc1")).traits.description
    assert f"vLLM {TESTED_VLLM}rc1 (not tested: {TESTED_VLLM} is)" in caplog.text
