"""A vLLM with little of everything: prefill comes in chunks, its cache overflows, and so does the store."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings

from akv.system.cache import History, Operation
from akv.system.cluster.connector.settings import vllm_flags
from akv.system.cluster.protocol import ProtocolError, Segments, config_digest, read_report, served
from tests.support.real_vllm import path_with
from tests.support.schedules import conversations, reference_logprobs, spell
from tests.support.tiny import save_tiny_model, tiny_model
from tests.support.vllm_driver import SAMPLING, Driver, agent, text, token_of

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # layers, keys and values, heads, dimensions, float32
STORE_TOKENS = 1500
FLAGS = ["--max-model-len=512", "--block-size=32", "--num-gpu-blocks-override=21", "--max-num-batched-tokens=96"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module", params=["stock", "rigged"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def vllm(start_vllm, folder, faults, kind):
    flags = vllm_flags(STORE_TOKENS * TOKEN_BYTES)
    env = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache
    if kind == "rigged":
        flags = [flag.replace("akv.system.cluster.connector.hooks", "rigged") for flag in flags]
        flags += ["--scheduler-cls=vllm.v1.core.sched.async_scheduler.AsyncScheduler"]
        env |= {"PYTHONPATH": path_with(Path(__file__).parent), "FAULTS": str(faults)}
    with start_vllm(folder, *FLAGS, *flags, store_bytes=None, env=env) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def driver(vllm):
    return Driver(vllm.url, tiny_model(head_dim=32))


@pytest.fixture
def salt(request):
    return request.node.name


def cut(seed):
    """200 tokens, of which the middle is dropped, and 40 more."""
    return text(240, seed), [Operation(200, ((20, 120),), reposition=True)]


def test_the_handshake_describes_the_replica(driver, folder):
    handshake = driver.handshake
    assert handshake.refusal is None
    assert handshake.config == config_digest(json.loads((folder / "config.json").read_text()))
    assert (handshake.dtype, handshake.failure_policy, handshake.sliding_windows) == ("float32", "fail", ())
    assert (handshake.window_tokens, handshake.cache_tokens) == (512, 640)
    assert (handshake.store_tokens, handshake.token_bytes) == (STORE_TOKENS, TOKEN_BYTES)


def test_the_worked_examples_agree_with_the_reference(driver):
    for spelling in [
        "A B C, drop A, D",
        "A B, drop A, C D",
        "A B C, drop B, reposition, D, drop D, E, reposition, F",
        "A B C, drop B, D, drop A, reposition, E",
        "A B C, drop B, reposition, D, drop A, reposition, E",
        "A B, drop A B, C",
    ]:
        driver.ask(*spell(spelling))


@settings(max_examples=40)
@given(conversations(longest_message=25))
def test_any_schedule_agrees_with_the_reference(driver, requests):
    for tokens, operations in requests:
        driver.ask([*tokens, 7], operations)


def test_the_trimmed_text_has_another_answer(driver, salt):
    tokens, operations = cut(0)
    driver.ask(tokens, operations, salt)
    trimmed = driver.plan(tokens, operations).prompt().tolist()
    (choice,) = driver.post({"prompt": trimmed, "max_tokens": 1} | SAMPLING).json()["choices"]
    (expected,) = reference_logprobs(driver.model, tokens, operations)
    assert (
        max(abs(value - expected[token_of(name)]) for name, value in choice["logprobs"]["top_logprobs"][0].items())
        > 0.1
    )
    assert not served(choice)


def test_a_turn_computes_only_what_is_new_however_long_the_history(driver, salt):
    before = 0
    for _, operations in agent(driver, salt, turns=30):
        assert driver.computed_tokens - before == 41 or not operations  # the new message and the reply's last token
        before = driver.computed_tokens
    assert operations[-1].index > 2 * driver.handshake.window_tokens


def loaded_by(driver, *request):
    before = driver.probe().stats.loaded_tokens
    driver.ask(*request)
    return driver.probe().stats.loaded_tokens - before


def test_a_turn_with_no_operation_loads_only_its_last_part_of_a_block_and_saves_only_what_is_new(driver, salt):
    tokens, operations = cut(11)
    tokens += driver.ask(tokens, operations, salt, max_tokens=30)
    before = driver.probe().stats.saved_tokens
    assert loaded_by(driver, [*tokens, *text(9, 0)], operations, salt) == (140 + 29) % 32
    assert driver.probe().stats.saved_tokens - before == 1 + 9 + 2


def test_an_operation_loads_only_from_near_its_first_change(driver, salt):
    tokens, operations = text(260, 12), [Operation(250, ((200, 210),), reposition=True)]
    driver.ask(tokens, operations, salt)
    operations.append(Operation(260, ((170, 180),), reposition=True))
    assert loaded_by(driver, [*tokens, 5], operations, salt) == 240 - 5 * 32
    operations.append(Operation(261, ((190, 195),)))  # a gap moves all that is before it
    assert loaded_by(driver, [*tokens, 5, 6], operations, salt) == 236


def test_a_reply_that_comes_back_spelled_differently_is_reused_up_to_the_difference(driver, salt):
    tokens = text(50, 1)
    reply = driver.ask(tokens, salt=salt, max_tokens=10)
    tokens += [*reply[:6], reply[6] ^ 1, 5, 5]
    (found,) = driver.probe(Segments(History(tokens), salt)).segments
    assert (found.resident, found.known_tokens, found.forks) == (((0, 56),), 56, True)
    before = driver.computed_tokens
    driver.ask(tokens, salt=salt)
    assert driver.computed_tokens - before == 3


def test_salts_share_nothing(driver, salt):
    driver.ask(*cut(2), salt)
    before = driver.computed_tokens
    driver.ask(*cut(2), salt + " of another")
    assert driver.computed_tokens - before == 240


def test_dropped_entries_are_evicted_before_an_idle_agents_active_ones(driver, salt):
    *_, (tokens, operations) = agent(driver, salt, turns=6)
    evicted = driver.probe().stats.evicted_tokens
    list(agent(driver, salt + " busy", turns=50))
    assert driver.probe().stats.evicted_tokens - evicted > STORE_TOKENS / 2
    before = driver.computed_tokens
    driver.ask([*tokens, 5], operations, salt)
    assert driver.computed_tokens - before <= 2


def test_an_evicted_history_fails_cleanly_and_is_restored(driver, salt):
    tokens, operations = cut(3)
    driver.ask(tokens, operations, salt)
    for seed in range(5):
        driver.run(driver.plan(text(400, seed), salt=salt + " flood"))
    plan = driver.plan(tokens, operations, salt)
    assert [found.resident for found in driver.probe(plan.segments).segments] == [(), ()]
    assert driver.post(plan.body()).status_code == 500
    driver.ask(tokens, operations, salt)


def test_preempted_requests_load_again(driver, salt):
    def preemptions():
        return float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", driver.client.get("/metrics").text, re.M)[1])

    histories = [cut(seed) for seed in range(4)]
    for history in histories:
        driver.restore(*history, salt)
    before = preemptions()
    with ThreadPoolExecutor(4) as pool:
        choices = list(pool.map(driver.run, [driver.plan(*history, salt, max_tokens=120) for history in histories]))
    assert preemptions() > before
    for history, choice in zip(histories, choices, strict=True):
        driver.judge(*history, choice, 120)


def test_plans_that_would_overfill_the_store_wait_their_turn(driver, salt):
    histories = [text(400, seed) for seed in range(8)]
    before = driver.probe().stats.saved_tokens
    with ThreadPoolExecutor(8) as pool:
        choices = list(pool.map(driver.run, [driver.plan(tokens, salt=salt) for tokens in histories]))
    assert driver.probe().stats.saved_tokens - before >= 8 * 399
    for tokens, choice in zip(histories, choices, strict=True):
        driver.judge(tokens, [], choice, 1)


def test_a_stream_proves_itself_at_once_and_what_it_computed_outlives_an_abort(driver, salt):
    tokens, operations = cut(4)
    driver.restore(tokens, operations, salt)
    body = driver.plan(tokens, operations, salt, max_tokens=350).body() | SAMPLING | {"stream": True}
    reply = []
    with driver.client.stream("POST", "/v1/completions", json=body) as response:
        lines = (line for line in response.iter_lines() if line)
        while len(reply) < 10:
            (choice,) = json.loads(next(lines).removeprefix("data: "))["choices"]
            assert served(choice)
            reply += map(token_of, choice["logprobs"]["tokens"])
    tokens += reply[:9]
    segment = driver.plan(tokens, operations, salt).segments[-1]
    assert any(driver.probe([segment]).segments[0].resident == ((0, 49),) for _ in range(400))
    driver.ask([*tokens, 5], [*operations, Operation(len(tokens), ((0, 10),))], salt)


def test_requests_that_are_aborted_at_any_moment_leave_nothing_wrong_behind(driver, salt):
    histories = [cut(seed) for seed in range(20, 24)]
    for history in histories:
        driver.restore(*history, salt)

    def abort(number):
        body = driver.plan(*histories[number % 4], salt, max_tokens=200).body() | SAMPLING | {"stream": True}
        with driver.client.stream("POST", "/v1/completions", json=body):
            time.sleep(number / 2000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(abort, range(40)))
    for history in histories:
        driver.ask(*history, salt)


def spoil(body, **fields):
    envelope = body["kv_transfer_params"]["akv"]
    return body | {"kv_transfer_params": {"akv": envelope | {"plan": envelope["plan"] | fields}}}


BAD = {
    "another model": lambda body: spoil(body, identity="other"),
    "a load past its segment": lambda body: spoil(body, loads=[[0, 0, 999, 0]]),
    "loads of the wrong type": lambda body: spoil(body, loads={"a": None}),
    "no segments": lambda body: spoil(body, segments=[]),
    "no output": lambda body: spoil(body, max_tokens=0),
    "another version": lambda body: body | {"kv_transfer_params": {"akv": {"version": 99, "plan": {}}}},
    "no object": lambda body: body | {"kv_transfer_params": {"akv": [1]}},
    "a lost plan": lambda body: body | {"kv_transfer_params": None},
    "a lost salt": lambda body: body | {"cache_salt": None},
    "another prompt": lambda body: body | {"prompt": [9, *body["prompt"]]},
    "prompt_logprobs": lambda body: body | {"prompt_logprobs": 1},
    "echo": lambda body: body | {"echo": True, "logprobs": 1},
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_plan_fails_alone_and_leaves_nothing_under_its_salt(driver, salt, fault):
    tokens, operations = cut(5)
    driver.restore(tokens, operations, salt)
    before = driver.probe().stats.failed_plans
    assert driver.post(BAD[fault](driver.plan(tokens, operations, salt).body())).status_code == 500
    assert driver.probe().stats.failed_plans == before + 1
    driver.ask(tokens, operations, salt)


def test_a_failed_stream_has_no_tokens(driver, salt):
    response = driver.post(driver.plan(*cut(6), salt, max_tokens=5).body() | {"stream": True})
    events = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert [list(json.loads(event)) for event in events[:-1]] == [["error"]]


def test_bad_plans_do_not_disturb_the_good_ones_beside_them(driver, salt):
    tokens, operations = cut(7)
    driver.restore(tokens, operations, salt)
    plan = driver.plan(tokens, operations, salt, max_tokens=20)
    bodies = [plan.body() | SAMPLING] * 6 + [replace(plan, identity="other").body()] * 6
    random.Random(0).shuffle(bodies)
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(driver.post, bodies))
    assert [response.status_code for response in responses] == [200 if "logprobs" in body else 500 for body in bodies]
    for response in responses:
        if response.is_success:
            driver.judge(tokens, operations, response.json()["choices"][0], 20)


def test_a_probe_of_another_version_is_told_so(driver):
    body = {"prompt": [0], "max_tokens": 1, "kv_transfer_params": {"akv": {"version": 99, "probe": {}}}}
    with pytest.raises(ProtocolError, match="version 99"):
        read_report(driver.post(body).json())


def test_resetting_vllms_caches_empties_the_store(driver, salt):
    tokens, operations = cut(8)
    driver.ask(tokens, operations, salt)
    driver.probe()  # by its end vLLM has let go of the blocks that were being saved
    driver.client.post("/reset_prefix_cache", params={"reset_external": True}).raise_for_status()
    before = driver.computed_tokens
    driver.ask(tokens, operations, salt)
    assert driver.computed_tokens - before == 240


def test_no_hook_met_an_exception_and_no_block_is_left_taken(driver, vllm):
    driver.run(driver.plan(text(510, 9), max_tokens=2))
    assert "AKV could not" not in vllm.log.read_text()
    print(f"worst difference: {driver.worst:.1e}")


@pytest.mark.parametrize("copy", ["load", "save"])
def test_a_copy_that_fails_costs_one_request_and_poisons_nothing(driver, salt, kind, faults, copy):
    if kind == "stock":
        pytest.skip("only the rigged server fails on demand")
    tokens, operations = text(400, 10), [Operation(200, ((20, 120),), reposition=True)]
    driver.probe()  # by its end earlier saves are done
    (faults / copy).touch()
    driver.restore(tokens, operations, salt)
    assert driver.post(driver.plan(tokens, operations, salt).body()).status_code == 500
    assert not (faults / copy).exists()
    driver.ask(tokens, operations, salt)


def test_a_failed_load_of_part_of_a_block_costs_one_request_and_poisons_nothing(driver, salt, kind, faults):
    if kind == "stock":
        pytest.skip("only the rigged server fails on demand")
    tokens = text(150, 13)
    driver.ask(tokens[:50], salt=salt)
    driver.probe()
    (faults / "load").touch()
    assert driver.post(driver.plan(tokens, salt=salt).body()).status_code == 500
    driver.ask(tokens, salt=salt)


def test_a_load_that_hangs_holds_up_no_other_request(driver, salt, kind, faults):
    if kind == "stock":
        pytest.skip("only the rigged server waits on demand")
    driver.restore(*cut(14), salt)
    (gate := faults / "gate").write_text("shut")
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(driver.run, driver.plan(*cut(14), salt))
            while gate.read_text() != "reached" and not waiting.done():
                time.sleep(0.01)
            driver.ask(text(40, 15), salt=salt, max_tokens=10)
            assert not waiting.done()
        finally:
            gate.unlink()
    driver.judge(*cut(14), waiting.result(), 1)
