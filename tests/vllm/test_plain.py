"""`auto` on a vLLM that has no connector, and on a model that the connector refuses."""

import subprocess

import pytest

from tests.support.families import FAMILIES
from tests.support.tiny import save_tiny_model
from tests.support.vllm_serving import PROBE, SERVE, assert_same, serving
from tests.support.wire import ROUTE, complete, connect, post

WINDOW = 1536
OPTIONS = ["--port=0", "--quiet", "--policy=auto"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)


@pytest.fixture(scope="module")
def vllm(start_vllm, folder):
    with start_vllm(folder, f"--max-model-len={WINDOW}", "--enable-prompt-tokens-details", store_bytes=None) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def client(vllm, folder):
    with serving([*SERVE, folder, *OPTIONS, "--upstream", vllm.url, "--api-key=a", "--api-key=b"]) as (client, line):
        assert f"vLLM 0.32.0 with {folder}; window 1,536; " in line
        assert "; window 1,536; no operations, so auto rebuilds its view: the upstream lacks" in line
        client.headers["Authorization"] = "Bearer a"
        yield client


def converse(client, turns=24):
    """Goes well past the window. Returns each turn's counters."""
    history, counters, rebuilds = [{"role": "user", "content": "Read the files."}], [], 0
    for turn in range(turns):
        reply = complete(client, messages=history, max_tokens=2, temperature=0, ignore_eos=True)
        counters.append(reply["usage"]["prompt_tokens_details"])
        rebuilds += "rebuilt" in reply["cache_operations"]
        call = {"id": f"call{turn}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": f"line {turn} " * 12}
        history += [{"role": "assistant", "tool_calls": [call]}, result]
    assert 1 <= rebuilds <= turns // 4
    assert sum(each["cached_tokens"] for each in counters) > sum(each["computed_tokens"] for each in counters)
    refusal = post(client, drop_message={"2": [1]})
    assert (refusal.status_code, "cannot drop or reposition" in refusal.text) == (400, True)
    return counters


def test_a_conversation_passes_the_window_and_its_counters_are_vllms(vllm, client):
    hits, prompts = vllm.counter("prefix_cache_hits_total"), vllm.counter("prompt_tokens_total")
    counters = converse(client)
    assert sum(each["cached_tokens"] for each in counters) == vllm.counter("prefix_cache_hits_total") - hits
    assert sum(each["active_tokens"] for each in counters) == vllm.counter("prompt_tokens_total") - prompts


def test_keys_and_salts_share_no_prefix(client):
    def cached(key, salt):
        body = {"messages": [{"role": "user", "content": "secret " * 50}], "max_tokens": 1, "cache_salt": salt}
        reply = client.post(ROUTE, json=body, headers={"Authorization": f"Bearer {key}"}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(*each) for each in ("ax", "bx", "ay", "ax")] == [False, False, False, True]


def test_free_and_enforced_replies_are_the_embedded_engines(client, serve, folder):
    letters = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[a-z]{8}$"}}}
    with serve(folder, "--dtype=float32", "--policy=auto") as (url, _), connect(url) as embedded:
        for fields in PROBE | {"max_tokens": 8}, PROBE | {"response_format": letters, "ignore_eos": False}:
            assert_same(complete(client, **fields), complete(embedded, **fields))


def test_a_model_with_another_tokenizer_stops_the_start(vllm, smollm):
    refused = subprocess.run([*SERVE, smollm, *OPTIONS, "--upstream", vllm.url], capture_output=True, text=True)
    assert (refused.returncode, "whose tokenizer is not that of our model" in refused.stderr) == (1, True)


def test_a_model_that_the_connector_refuses_is_served_and_the_first_line_says_why(
    tmp_path, vllm_python, vllm_environment
):
    folder = save_tiny_model(tmp_path, **FAMILIES["smollm3"], head_dim=32, hidden_size=128, intermediate_size=128)
    command = [*SERVE, folder, *OPTIONS, "--dtype=float32", "--engine=vllm", "--vllm-python", vllm_python]
    command += ["--", "--enforce-eager", f"--max-model-len={WINDOW}", "--model-impl=transformers"]
    with serving(command, vllm_environment) as (client, line):
        assert "no operations, so auto rebuilds its view: vLLM runs it on Transformers' modules" in line
        converse(client)
