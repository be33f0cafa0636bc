"""`akv serve --upstream`, in front of vllm-router and two replicas."""

import contextlib
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tiny import save_tiny_model
from tests.support.vllm_serving import PROBE, SERVE, assert_operations_tell, assert_same, serving
from tests.support.wire import ROUTE, complete, connect, open_request, read_until

AGENTS = 16  # all on one replica once in 32,768 runs
KEY = "upstream-key"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)


@pytest.fixture(scope="module")
def survivor(start_vllm, folder):
    with start_vllm(folder, f"--api-key={KEY}") as vllm:
        yield vllm


def turn_of(agent, turn, **fields):
    """The agents share a system prompt."""
    messages = [{"role": "system", "content": "Be an agent. " * 5}, {"role": "user", "content": f"Task {agent}."}]
    for number in range(turn):
        call = {"id": f"call{number}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": f"result {agent} {number} " * 3}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    return {"messages": messages, "cache_policy": "rolling:keep=1", "max_tokens": 4, **PROBE} | fields


def test_each_agent_keeps_its_cache_and_a_replicas_death_changes_no_answer(
    survivor, start_vllm, start_router, serve, folder, vllm_environment
):
    def take_turn(turn):
        """Returns how many tokens each agent's request computed, less those that the embedded engine computed."""
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda agent: complete(client, **turn_of(agent, turn)), range(AGENTS)))
        excess = []
        for agent, reply in enumerate(replies):
            wanted = complete(embedded, **turn_of(agent, turn))
            assert_same(reply, wanted)
            ours, theirs = (each["usage"]["prompt_tokens_details"]["computed_tokens"] for each in (reply, wanted))
            excess.append(ours - theirs)
        return excess

    def text_of(lines):
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        assert not any("error" in chunk for chunk in chunks)
        return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])

    with contextlib.ExitStack() as stack:
        victim = stack.enter_context(start_vllm(folder, f"--api-key={KEY}"))
        command = [
            *SERVE,
            folder,
            "--port=0",
            "--quiet",
            "--upstream",
            stack.enter_context(start_router("--worker-urls", survivor.url, victim.url)),
        ]
        client, line = stack.enter_context(serving(command, vllm_environment | {"AKV_UPSTREAM_KEY": KEY}))
        embedded = stack.enter_context(connect(stack.enter_context(serve(folder, "--dtype=float32"))[0]))
        assert "2 replicas seen" in line

        fewer = ({"cache_policy": f"rolling:{each}"} for each in ("keep=9", "keep=1,reposition=never"))
        assert_operations_tell(embedded, turn_of(0, 3), *fewer)
        take_turn(0)
        assert take_turn(1) == take_turn(2) == take_turn(3) == [0] * AGENTS

        def is_on_victim(agent):
            before = victim.counter("prompt_tokens_total")
            complete(client, **turn_of(agent, 3))
            return victim.counter("prompt_tokens_total") > before

        placed = [is_on_victim(agent) for agent in range(AGENTS)]
        assert set(placed) == {True, False}

        for_victim = turn_of(placed.index(True), 3, max_tokens=400, stream=True, temperature=1, seed=7, logprobs=False)
        del for_victim["top_logprobs"]
        undisturbed = text_of(client.post(ROUTE, json=for_victim).content.split(b"\n"))
        with client.stream("POST", ROUTE, json=for_victim) as response:
            parts = response.iter_bytes()
            first = next(parts)
            victim.kill()
            assert text_of(b"".join([first, *parts]).split(b"\n")) == undisturbed
        assert "akv_restorations_total 1.0" in client.get("/metrics").text  # so it did die in mid-reply

        placed[placed.index(True)] = False
        assert [excess > 0 for excess in take_turn(4)] == placed
        assert take_turn(5) == [0] * AGENTS


def test_a_client_that_leaves_ends_its_reply_in_vllm(survivor, start_router, folder):
    with (
        start_router("--worker-urls", survivor.url) as url,
        serving([*SERVE, folder, "--port=0", "--quiet", "--upstream", url, "--upstream-key", KEY]) as (client, _),
    ):
        before = survivor.counter("generation_tokens_total")
        with open_request(client, stream=True, ignore_eos=True, max_tokens=1900) as connection:
            read_until(connection, b"data: ")
        count = None
        while count != (count := survivor.counter("generation_tokens_total")):
            time.sleep(2)
        assert 0 < count - before < 1900


def test_a_replica_without_the_connector_stops_the_start(survivor, start_vllm, start_router, folder):
    with start_vllm(folder, store_bytes=None) as plain, start_router("--worker-urls", survivor.url, plain.url) as url:
        command = [*SERVE, folder, "--port=0", "--upstream", url, "--upstream-key", KEY]
        refused = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "the connector is missing" in refused.stderr
