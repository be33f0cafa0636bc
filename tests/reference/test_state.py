import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from akv.reference import State
from akv.system.cache import Operation
from tests.schedules import reference_logprobs, spell
from tests.tiny import tiny_model


def test_appends_alone_are_an_ordinary_forward_pass():
    model = tiny_model()
    state = State(model)
    state.append([5, 6, 7])
    torch.testing.assert_close(
        state.append([8, 9]), model(torch.tensor([[5, 6, 7, 8, 9]])).logits[0, -1].log_softmax(0)
    )


def test_with_one_layer_a_drop_and_a_reposition_are_trimming():
    """First-layer entries depend on nothing but their token and position, so here the answer is known."""
    model = tiny_model(num_hidden_layers=1)
    (moved,) = reference_logprobs(model, *spell("A B C D, drop A C, reposition, E"))
    (gapped,) = reference_logprobs(model, *spell("A B C D, drop A C, E"))
    (trimmed,) = reference_logprobs(model, *spell("B D E"))
    torch.testing.assert_close(moved, trimmed)
    assert (gapped - trimmed).abs().max() > 0.1


def test_it_gives_the_expected_values_of_the_contract(shared, smollm):
    expected = json.loads(shared("spec/expected.json").read_bytes())
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    tokenizer, messages = AutoTokenizer.from_pretrained(smollm), expected["messages"]
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    edges = [0] + [
        len(tokenizer.apply_chat_template(messages[: i + 1], return_dict=False)) for i in range(len(messages))
    ]
    for case in expected["cases"][-4:]:
        operations = [
            Operation(end, [edges[j : j + 2] for j in case["drop_message"].get(str(i), [])], i in case["reposition"])
            for i, end in enumerate(edges[1:])
        ]
        (logprobs,) = reference_logprobs(model, tokens, operations)
        assert logprobs[case["top_token_ids"]].tolist() == pytest.approx(case["top_logprobs"], abs=1e-3)
