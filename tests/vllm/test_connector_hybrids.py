"""Attention beside recurrent layers. vLLM's CPU kernels run Qwen's only in bfloat16, and LFM2's in float32 too."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings

from akv.system.cache import History, Operation
from akv.system.cluster.connector.settings import vllm_flags
from tests.support.families import FAMILIES, SECTIONS
from tests.support.real_vllm import PLAIN_ROTARY, path_with
from tests.support.schedules import conversations, spell
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.vllm_driver import Driver, agent, text

SHAPE = {"head_dim": 32, "hidden_size": 128, "intermediate_size": 128}
LFM2 = {"model_type": "lfm2", "num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
LFM2 |= {"block_auto_adjust_ff_dim": False, "conv_dim": 128, "block_dim": 128, "block_multiple_of": 32}
QWEN = FAMILIES["qwen3.5"] | {"rope_parameters": SECTIONS | {"mrope_section": [4, 2, 2], "rope_theta": 100.0}}
QWEN |= {"initializer_range": 0.06}
QWEN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
AHEAD = ["--scheduler-cls=vllm.v1.core.sched.async_scheduler.AsyncScheduler", *vllm_flags(2**26)]
AHEAD = [flag.replace("akv.system.cluster.connector.hooks", "rigged") for flag in AHEAD]
SMALL = ["--block-size=32", "--num-gpu-blocks-override=28", "--max-num-batched-tokens=96"]
SERVERS = {  # the model, vLLM's flags, and the tolerance
    "qwen3.5": (QWEN, ["--dtype=bfloat16"], 0.1),
    "lfm2": (LFM2, [PLAIN_ROTARY, *SMALL], 1e-3),
    "lfm2 a step ahead with no prefix cache": (LFM2, [PLAIN_ROTARY, "--no-enable-prefix-caching", *AHEAD], 1e-3),
}


@torch.no_grad()
def lift_attention_above_rounding(model):
    for name, weight in model.named_parameters():
        weight *= {"out_proj": 0.2, "down_proj": 0.3, "o_proj": 3}.get(name.split(".")[-2], 1)
        weight += "q_norm" in name
        weight.copy_(weight.bfloat16())


@pytest.fixture(scope="module", params=SERVERS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def driver(start_vllm, tmp_path_factory, kind):
    (shape, flags, tolerance), here = SERVERS[kind], Path(__file__).parent
    model, folder = tiny_model(**SHAPE | shape), tmp_path_factory.mktemp("model")
    if shape is QWEN:
        lift_attention_above_rounding(model)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    env = {"PYTHONPATH": path_with(here / "text_only" if shape is QWEN else here), "FAULTS": str(folder)}
    with start_vllm(folder, "--max-model-len=640", *flags, env=env) as vllm:
        driver = Driver(vllm.url, model, tolerance)
        assert (driver.handshake.refusal, driver.handshake.checkpoint_tokens > 0) == (None, True)
        yield driver
        print(f"worst difference: {driver.worst:.1e}")
        assert "AKV could not" not in vllm.log.read_text()


@pytest.fixture
def salt(request):
    return request.node.name


def cut(seed):
    return text(240, seed), [Operation(236, ((20, 220),), reposition=True)]


@settings(max_examples=20)
@given(conversations(longest_message=25))
def test_any_schedule_agrees_with_the_reference(driver, requests):
    for tokens, operations in requests:
        history = History([*tokens, 7], operations)
        assume(all(len(history.view(number + 1).indices) for number in range(history.operation_count)))
        assume(history.segment_stops[0] > 1)  # see SHORTEST_PROMPT
        driver.ask([*tokens, 7], operations)


@pytest.mark.parametrize("reposition", [True, False])
def test_a_turn_computes_only_what_is_new(driver, salt, reposition):
    before = 0
    for _, operations in agent(driver, salt, turns=10, reposition=reposition):
        assert driver.computed_tokens - before == 41 or not operations
        before = driver.computed_tokens


def test_a_state_is_right_wherever_in_a_block_it_is_stored(driver, salt):
    for length in (126, 127, 128, 129):
        tokens = text(length + 20, length)
        operations = [Operation(length + 10, ((5, 15),), reposition=True), Operation(length + 19, ((30, 100),))]
        driver.ask(tokens, operations, salt, max_tokens=6)


def test_where_vllms_entries_go_further_than_any_state_it_does_not_compute_the_trimmed_text(driver, salt):
    tokens, operations = text(600, 1), [Operation(200, ((20, 120),), reposition=True)]
    driver.run(driver.plan(tokens, operations, salt, segment=0))
    driver.run(driver.plan(tokens, operations, salt))
    for length in (420, 360):
        driver.judge(tokens[:length], operations, driver.run(driver.plan(tokens[:length], operations, salt)), 1)


def test_a_reply_that_ends_at_a_stop_token_leaves_its_state(driver, salt):
    tokens, operations = cut(2)
    reply = driver.ask(tokens, operations, salt + " before", max_tokens=5)
    reply = reply[: reply.index(reply[-1]) + 1]
    driver.restore(tokens, operations, salt)
    body = driver.plan(tokens, operations, salt, max_tokens=50).body()
    driver.post(body | {"temperature": 0, "ignore_eos": True, "stop_token_ids": reply[-1:]}).raise_for_status()
    before = driver.computed_tokens
    driver.ask([*tokens, *reply, 5], operations, salt)
    assert driver.computed_tokens - before <= 2


def test_requests_side_by_side_keep_their_own_states_even_if_preempted(driver, salt, kind):
    histories = [cut(seed) for seed in range(5)]
    for history in histories:
        driver.restore(*history, salt)
    with ThreadPoolExecutor(5) as pool:
        choices = list(pool.map(driver.run, [driver.plan(*history, salt, max_tokens=140) for history in histories]))
    for history, choice in zip(histories, choices, strict=True):
        driver.judge(*history, choice, 140)
    preemptions = re.search(r"^vllm:num_preemptions_total\S* (\S+)", driver.client.get("/metrics").text, re.M)[1]
    assert float(preemptions) or kind != "lfm2"


def test_a_plan_with_a_state_and_no_entry_fails(driver, salt):
    history = spell("A B, drop A B, C")
    driver.restore(*history, salt)
    assert driver.post(driver.plan(*history, salt).body()).status_code == 500
