"""vLLM's own n-gram drafts, beside the connector."""

import json
from dataclasses import replace

import pytest

from akv.system.cluster.launch import running_vllm
from akv.system.contract import Operation, Request, Sampling, UnsupportedError
from tests.support.engines import Multiples, collect, said, submit
from tests.support.tiny import save_tiny_model, tiny_model
from tests.support.vllm_driver import text
from tests.support.vllm_serving import assert_exact

DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# With tied embeddings and little else, a model tends to repeat itself, so that some drafts are right.
SETTINGS = {"head_dim": 32, "tie_word_embeddings": True, "initializer_range": 0.1}
MODEL = tiny_model(**SETTINGS)
SAMPLING = Sampling(temperature=0, max_tokens=40, ignore_eos=True, top_logprobs=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **SETTINGS)


@pytest.fixture(scope="module")
def vllm(start_vllm, folder):
    with start_vllm(folder, f"--speculative-config={json.dumps(DRAFTS)}") as vllm:
        yield vllm


@pytest.fixture(scope="module")
def engine(folder, vllm):
    with running_vllm(str(folder), (), vllm.url) as engine:
        yield engine


def test_the_entries_of_drafted_replies_are_stored_and_moved_exactly(vllm, engine):
    tokens, operations, new_tokens = text(150, 0), [], 150
    for turn in range(1, 7):
        request = Request(tuple(tokens), tuple(operations), SAMPLING)
        assert_exact(MODEL, request, updates := collect(submit(engine, request)))
        assert updates[0].usage.computed_tokens <= new_tokens
        tokens, new_tokens = [*tokens, *said(updates), *text(30, turn)], 31
        operations.append(Operation(len(tokens) - 4, ((20 * turn, 20 * turn + 15),), turn % 3 > 0))
    right, drafted = (vllm.counter(f"spec_decode_num_{name}_tokens_total") for name in ("accepted", "draft"))
    assert 0 < right < drafted


def test_a_guide_is_heeded_and_what_vllm_cannot_do_with_drafts_is_refused(engine):
    guide = Multiples(1, 1, 1, 1, 1, 7, 999, 2)
    request = Request(tuple(text(90, 1)), (Operation(80, ((5, 40),), True),), SAMPLING, guide=guide)
    assert_exact(MODEL, request, updates := collect(submit(engine, request)))
    assert guide.chosen == said(updates)
    with pytest.raises(UnsupportedError, match="min_p"):
        submit(engine, replace(request, sampling=Sampling(min_p=0.1)))
