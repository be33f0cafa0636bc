import contextlib
import json
import re
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from akv.checks.server import endpoint, exactness
from akv.checks.server.endpoint import Observation, distance
from akv.checks.server.findings import RoundingJudge
from akv.checks.server.reference import ReferenceCheck
from akv.cli import main
from akv.prompt import Renderer
from akv.system.api import Chat
from akv.system.api.dialects import cache_fields
from akv.system.embedded.engine import EmbeddedEngine
from akv.system.model.load import load_engine
from tests.support.puppet import listening
from tests.support.tiny import save_tiny_model, tiny_tokenizer


class Tamperer:
    """Stands between the API and the engine's worker, and passes each request through `fault`."""

    def __init__(self, worker):
        self._worker, self.fault, self.url = worker, lambda request: request, None

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def submit(self, request, deliver):
        return self._worker.submit(self.fault(request), deliver)


@contextlib.contextmanager
def serving(folder, dtype, api_keys=()):
    engine = load_engine(str(folder), dtype=dtype, threads=1, cache_tokens=2048)
    with contextlib.closing(EmbeddedEngine(engine)) as worker:
        server = Tamperer(worker)
        with listening(Chat("tiny", Renderer(tiny_tokenizer()), server), api_keys) as server.url:
            yield server


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder, "float32") as server:
        yield server


@pytest.fixture(scope="module")
def guarded(tiny_folder):
    with serving(tiny_folder, "bfloat16", ["secret"]) as server:
        yield server


@pytest.fixture
def check(capsys):
    def run(url, *flags):
        """The names of the checks with each outcome."""
        status = main(["check", "server", url, "--json", *flags])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        outcomes = {"pass": set(), "fail": set(), "not shown": set()}
        for finding in report["checks"]:
            outcomes[finding["outcome"]].add(finding["name"])
        assert report["ok"] == (not outcomes["fail"])
        return outcomes

    return run


def test_our_server_passes_everything_in_bfloat16(guarded, tiny_folder, check):
    outcomes = check(guarded.url, "--api-key", "secret", "--model", str(tiny_folder))
    assert (outcomes["fail"], outcomes["not shown"]) == (set(), set())
    assert {"answers equal the reference", "the answer survives eviction"} <= outcomes["pass"]


def test_our_server_passes_in_float32_with_the_standard_library_alone(server):
    code = f"import sys; sys.path[:0] = {sys.modules['akv'].__path__[0] + '/..'!r},; import akv.__main__"
    output = subprocess.check_output([sys.executable, "-S", "-c", code, "check", "server", server.url], text=True)
    assert output.endswith(" passed, 0 failed, 0 not shown.\n")
    assert re.findall(r"^ +(load A|load B|idle|reuse A)", output, re.MULTILINE)[3:8] == [
        *("load A", "load B", "idle", "idle", "reuse A")
    ]


def test_a_hybrid_is_not_faulted_for_what_its_recurrent_layers_have_seen(tmp_path, check):
    layers = ["full_attention", "conv", "full_attention"]
    folder = save_tiny_model(tmp_path, model_type="lfm2", num_hidden_layers=3, layer_types=layers)
    with serving(folder, "float32") as server:
        outcomes = check(server.url)
    assert outcomes["fail"] == set()
    assert "a drop that nothing saw is a trim" in outcomes["not shown"]
    assert {"warm equals cold", "the answer survives eviction"} <= outcomes["pass"]


def ignores_the_fields(request):
    return replace(request, operations=())


def ignores_drops(request):
    return replace(request, operations=[replace(operation, drop=()) for operation in request.operations])


def ignores_repositions(request):
    return replace(request, operations=[replace(operation, reposition=False) for operation in request.operations])


def trims_the_text(request):
    gone = {index for operation in request.operations for span in operation.drop for index in range(*span)}
    return replace(request, tokens=[t for index, t in enumerate(request.tokens) if index not in gone], operations=())


def matches_on_tokens_alone():
    """A prompt that was seen before is answered from the state that it left, whatever its operations are now."""
    seen = {}
    return lambda request: seen.setdefault(tuple(request.tokens), request)


def drops_at_the_end(request):
    first, *rest = request.operations or [None]
    late = [replace(operation, index=len(request.tokens) - len("-assistant\n")) for operation in rest]
    return replace(request, operations=[first, *late]) if rest else request


def keeps_a_token_of_each_drop(request):
    def shorter(operation):
        return replace(operation, drop=tuple((start, stop - 1) for start, stop in operation.drop))

    return replace(request, operations=[*request.operations[:1], *map(shorter, request.operations[1:])])


def restores_wrongly():
    """Once others have been through the cache, a prompt comes back as trimmed text."""
    last_seen, clock = {}, iter(range(10**6))

    def fault(request):
        key, now = tuple(request.tokens), next(clock)
        absence, last_seen[key] = now - last_seen.get(key, now), now
        return trims_the_text(request) if absence > 4 else request

    return fault


@pytest.mark.parametrize(
    ("fault", "failures"),
    [
        (ignores_the_fields, {"a drop changes the answer", "the counters follow the operations"}),
        (ignores_drops, {"a drop changes the answer", "a drop's timing matters", "a reposition changes the answer"}),
        (ignores_repositions, {"a reposition changes the answer", "a reposition's timing matters"}),
        (trims_the_text, {"a drop's timing matters", "a reposition changes the answer", "lifecycle, idle for 2"}),
        (matches_on_tokens_alone(), {"warm equals cold", "a drop leaves a neighbour's answer"}),
        (drops_at_the_end, {"a drop's timing matters", "a reposition's timing matters", "lifecycle, idle for 0"}),
        (keeps_a_token_of_each_drop, {"answers equal the reference", "a drop that nothing saw is a trim"}),
        (restores_wrongly(), {"the answer survives eviction"}),
    ],
)
def test_a_wrong_server_fails(server, check, monkeypatch, tiny_folder, fault, failures):
    monkeypatch.setattr(server, "fault", fault)
    flags = ("--model", str(tiny_folder)) if "answers equal the reference" in failures else ()
    assert check(server.url, *flags)["fail"] >= failures


def test_a_server_that_caches_nothing_serves_bad_operations_and_miscounts_fails(server, check, monkeypatch):
    def read(lines, read=endpoint._read_answer):
        answer = read(lines)
        return replace(answer, counters={**answer.counters, "computed_tokens": 1})

    salts = map(str, range(10**6))
    monkeypatch.setattr(server, "fault", lambda request: replace(request, salt=next(salts)))
    monkeypatch.setattr(cache_fields, "_repositions", lambda given, field, count: frozenset(given) & {*range(count)})
    monkeypatch.setattr(endpoint, "_read_answer", read)
    outcomes = check(server.url)
    assert outcomes["fail"] >= {
        "a drop leaves a neighbour's cache",
        "bad operations are refused",
        "the counters add up",
    }
    assert "warm equals cold" in outcomes["not shown"]


@pytest.mark.parametrize("has_logprobs", [True, False])
def test_a_server_that_tells_less_is_not_failed_for_it(server, check, monkeypatch, has_logprobs):
    def read(lines, read=endpoint._read_answer):
        answer = read(lines)
        counters = {name: answer.counters[name] for name in ("cached_tokens", "repos_tokens", "drop_skipped_tokens")}
        return Observation(answer.logprobs if has_logprobs else {}, answer.prompt_tokens, counters)

    monkeypatch.setattr(endpoint, "_read_answer", read)
    monkeypatch.setattr(endpoint.Endpoint, "models", lambda self: [{"id": "tiny"}])
    outcomes = check(server.url)
    assert not outcomes["fail"]
    assert {"lifecycle, idle for 5", "the counters add up"} <= outcomes["pass"]
    assert {"warm equals cold", "the answer survives eviction"} <= outcomes["pass" if has_logprobs else "not shown"]


def test_eviction_is_not_shown_if_the_effort_runs_out(server, monkeypatch):
    monkeypatch.setattr(exactness, "MOST_FILLER_TOKENS", 1024)
    [finding] = exactness.check_eviction(endpoint.Endpoint.greeted(server.url, None), RoundingJudge(0.0))
    assert finding.outcome == "not shown"


def test_another_model_than_the_servers_is_named_as_the_likely_cause(server, tmp_path):
    other = ReferenceCheck(str(save_tiny_model(tmp_path, num_hidden_layers=1)))
    [finding] = other.check(endpoint.Endpoint.greeted(server.url, None))
    assert finding.outcome == "fail"
    assert "Is --model the server's model" in finding.detail


@pytest.mark.parametrize("fault", [ignores_drops, ignores_repositions])
def test_the_reference_fails_a_server_that_ignores_an_operation(server, tiny_folder, monkeypatch, fault):
    monkeypatch.setattr(server, "fault", fault)
    [finding] = ReferenceCheck(str(tiny_folder)).check(endpoint.Endpoint.greeted(server.url, None))
    assert finding.outcome == "fail"
    assert finding.figures["rounding"] < 1e-3  # a fault that passed for rounding would widen the tolerance


def test_agreeing_with_the_reference_shows_nothing_if_the_operations_are_out_of_the_models_sight(tmp_path):
    folder = save_tiny_model(tmp_path, model_type="mistral", sliding_window=4)
    with serving(folder, "float32") as server:
        server.fault = ignores_the_fields
        [finding] = ReferenceCheck(str(folder)).check(endpoint.Endpoint.greeted(server.url, None))
    assert finding.outcome == "not shown"


@pytest.mark.parametrize(("apart", "outcome"), [(0.04, "fail"), (0.2, "not shown"), (0.4, "pass")])
def test_a_difference_counts_only_well_above_rounding(apart, outcome):
    one, other = (Observation({b"a": -1 - shift, b"b": -2 - shift}, 1, {}) for shift in (0, apart))
    assert RoundingJudge(rounding=0.1).different("", [(one, other)]).outcome == outcome


def test_a_near_tie_at_the_end_of_the_list_is_no_difference():
    assert distance({b"a": -1.0, b"b": -5.0}, {b"a": -1.0, b"c": -5.001}) < 0.001


def test_an_unreachable_server_is_one_line(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["check", "server", f"http://127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert re.fullmatch(r"akv check: cannot reach http://127.0.0.1:\d+/v1/models: .*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "words"),
    [((), r"give it with --api-key or \$AKV_CLIENT_KEY"), (("--api-key", "k"), "refused the API key")],
)
def test_a_missing_or_wrong_key_is_one_line(guarded, capsys, monkeypatch, flags, words):
    monkeypatch.setenv("AKV_API_KEY", "secret")
    assert main(["check", "server", guarded.url, *flags]) == 1
    assert re.fullmatch(f"akv check: .*{words}\n", capsys.readouterr().err)
