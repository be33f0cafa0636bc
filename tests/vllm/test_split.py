"""Separate prefill and decode workers, joined by NIXL, behind vllm-router's mode for them."""

import contextlib
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import httpx
import pytest

from akv import cli
from akv.system.cache import History
from akv.system.cluster import handover
from akv.system.cluster.launch import running_vllm
from akv.system.cluster.planning import reply_plan
from akv.system.cluster.protocol import SHORTEST_PROMPT, Probe, Segments, read_report
from akv.system.contract import Operation, Request, Sampling
from tests.support.engines import Multiples, collect, said, submit
from tests.support.real_vllm import free_ports
from tests.support.tiny import save_tiny_model, tiny_model
from tests.support.vllm_driver import text
from tests.support.vllm_serving import SERVE, assert_exact, serving

MODEL = tiny_model(head_dim=32)
ROUTER = ["--vllm-pd-disaggregation", "--health-check-interval-secs=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)


@pytest.fixture(scope="module")
def start_pair(start_vllm, folder):
    def worker(role, port):
        transfer = {"kv_connector": "AKVSplitConnector", "kv_role": role}
        transfer["kv_connector_module_path"] = "akv.system.cluster.connector.split"
        transfer["kv_connector_extra_config"] = {"store_bytes": 2**21}
        flags = ["--max-model-len=1024", "--generation-config=vllm", f"--kv-transfer-config={json.dumps(transfer)}"]
        flags += ["--num-gpu-blocks-override=12"] * (role == "kv_consumer")  # so that it can be made to preempt
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        return start_vllm(folder, *flags, store_bytes=None, env=env)

    @contextlib.contextmanager
    def start():
        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
            yield list(pool.map(stack.enter_context, map(worker, ["kv_producer", "kv_consumer"], free_ports(2))))

    return start


@pytest.fixture(scope="module")
def pair(start_pair):
    with start_pair() as pair:
        yield pair


def router_flags(*pairs):
    return ROUTER + [word for one, other in pairs for word in ("--prefill", one.url, "--decode", other.url)]


@pytest.fixture(scope="module")
def url(start_router, pair):
    with start_router(*router_flags(pair)) as url:
        yield url


@pytest.fixture(scope="module")
def engine(folder, url):
    with running_vllm(str(folder), (), url) as engine:
        assert "separate prefill and decode" in engine.traits.description
        yield engine


def request_for(tokens, operations, name, max_tokens=5, guide=None):
    sampling = Sampling(temperature=0, max_tokens=max_tokens, ignore_eos=True, top_logprobs=5)
    return Request(tuple(tokens), tuple(operations), sampling, name, guide, name)


def computed_by(worker):
    return worker.counter("prompt_tokens_by_source_total", 'source="local_compute"')


@pytest.mark.parametrize("reposition", [True, False], ids=["repositioned", "with gaps"])
def test_a_conversation_is_exact_and_each_token_is_prefilled_once_and_on_the_prefill_worker(engine, pair, reposition):
    tokens, operations, name, (prefiller, decoder) = list(text(150, 0)), [], uuid.uuid4().hex, pair
    before = computed_by(prefiller), computed_by(decoder)
    counted = 0
    for turn in range(1, 7):
        request = request_for(tokens, operations, name)
        assert_exact(MODEL, request, updates := collect(submit(engine, request)))
        counted += updates[0].usage.computed_tokens
        tokens += [*said(updates), *text(90, turn)]
        if turn % 3:
            operations.append(Operation(len(tokens) - 4, ((60 * turn, 60 * turn + 50),), reposition))
    assert counted == len(request.tokens)
    probing_tokens = turn * len(SHORTEST_PROMPT)
    assert computed_by(prefiller) - before[0] == counted + probing_tokens
    assert computed_by(decoder) - before[1] == probing_tokens  # vLLM does not count the last token, which it repeats


def test_an_enforced_reply_is_exact_also_where_an_operation_ends_the_prompt(engine):
    operations = [Operation(200, ((20, 120),), True)]
    request = request_for(text(200, 1), operations, "enforced", 8, Multiples(1, 7, 999, 2))
    assert_exact(MODEL, request, collect(submit(engine, request)))


def test_a_preempted_reply_is_prefilled_again_and_not_computed_from_the_trimmed_text(engine, pair):
    operations = [Operation(380, ((20, 150),), True)]
    requests = [request_for(text(385, seed), operations, f"crowd {seed}", 420) for seed in range(4)]
    for request, outcomes in [(request, submit(engine, request)) for request in requests]:
        assert_exact(MODEL, request, collect(outcomes))
    assert "it was preempted" in pair[1].log.read_text()


def post(address, body, **fields):
    return httpx.post(f"{address}/v1/completions", json=handover.carried(body) | fields, trust_env=False, timeout=120)


def new_plan(url):
    identity, history = read_report(post(url, Probe().body()).json()).handshake.identity, History(text(20, 0))
    return reply_plan(history, Segments(history, uuid.uuid4().hex), identity, 3).body()


def test_a_decode_worker_fails_a_plan_that_no_prefill_worker_has_carried_out(url, pair):
    body = new_plan(url)
    assert [post(address, body).status_code for address in (pair[1].url, url)] == [500, 200]


def test_a_decode_worker_fetches_nothing_once_the_lease_has_run_out(url, pair):
    for late_s, status in (0, 200), (30, 500):
        body = new_plan(url)
        params = post(pair[0].url, body, kv_transfer_params={"do_remote_decode": True}).json()["kv_transfer_params"]
        params[handover.LEASE_END] -= late_s
        assert post(pair[1].url, body, kv_transfer_params=params).status_code == status
    assert "lease has run out" in pair[1].log.read_text()


def test_the_server_check_passes(url, folder, capsys):
    with serving([*SERVE, folder, "--port=0", "--quiet", "--upstream", url]) as (client, _):
        status = cli.main(["check", "server", str(client.base_url), "--model", str(folder), "--json"])
    findings = json.loads(capsys.readouterr().out)["checks"]
    assert ([finding for finding in findings if finding["outcome"] != "pass"], status) == ([], 0)


def test_killing_either_worker_changes_no_answer(pair, url, start_pair, start_router, folder):
    """The spare pair is the one that dies."""

    def is_on(name, workers):
        before = [each.counter("request_success_total") for each in workers]
        collect(submit(engine, request_for([5, 6], (), name, 1)))
        return all(each.counter("request_success_total") > count for each, count in zip(workers, before, strict=True))

    with (
        start_pair() as doomed,
        start_router(*router_flags(pair, doomed)) as wider,
        running_vllm(str(folder), (), wider) as engine,
    ):
        name = next(name for number in range(200) if is_on(name := f"agent {number}", doomed))
        tokens, operations = list(text(300, 2)), [Operation(200, ((10, 90),)), Operation(290, ((120, 160),), True)]
        request, outcomes = request_for(tokens, operations, name, 400), SimpleQueue()

        def deliver(outcome):
            if outcomes.qsize() == 3:
                doomed[1].kill()
            outcomes.put(outcome)

        before = pair[1].counter("generation_tokens_total")
        engine.submit(request, deliver)
        doomed[1].process.wait(600)
        assert_exact(MODEL, request, updates := collect(outcomes))
        assert pair[1].counter("generation_tokens_total") > before  # so it did die in mid-reply

        # The prefill worker dies after its answer, and before the decode worker has fetched the entries.
        body = new_plan(url)
        prefilled = post(doomed[0].url, body, kv_transfer_params={"do_remote_decode": True}).json()
        assert handover.PREFILLED in prefilled["kv_transfer_params"]
        doomed[0].kill()
        assert post(pair[1].url, body, kv_transfer_params=prefilled["kv_transfer_params"]).status_code == 500

        request = request_for([*tokens, *said(updates)[:50], 7, 8], operations, name)
        assert_exact(MODEL, request, updates := collect(submit(engine, request)))
        assert updates[0].usage.computed_tokens == len(request.tokens)
        assert engine.stats().reachable
