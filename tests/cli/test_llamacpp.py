"""`--engine llamacpp` as a user meets it."""

import json
import re
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import numpy as np
import psutil
import pytest

from akv.cli import main
from akv.gguf import find, read_header
from akv.prompt import Renderer
from akv.system.contract import Operation
from akv.system.llamacpp import flags, launch
from tests.support.conformance import EXPECTED
from tests.support.engines import collect, submit
from tests.support.gguf_files import write_gguf
from tests.support.llama import EXACT, binary, error_of, in_16_bits, request, started, tiny_gguf

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, gguf=None); from akv.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("model"))[1]


@pytest.fixture(scope="module")
def published(tmp_path_factory, smollm):
    binary()
    return in_16_bits(smollm, tmp_path_factory.mktemp("model"))


@contextmanager
def serving(file, *arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", file, "--engine=llamacpp", "--llama-server", binary()]
    with subprocess.Popen([*command, "--port=0", "--quiet", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            with httpx.Client(
                base_url=re.search(r"http://[^\s/]+", line).group(), trust_env=False, timeout=120
            ) as client:
                yield client, line, process
        finally:
            process.terminate()


def test_it_passes_the_servers_checks_with_no_torch_and_leaves_nothing_behind_when_killed(tiny, capsys):
    with serving(tiny, "--spill-size=1.5MB", "--", *EXACT) as (client, line, process):
        assert "window 2,048; 1 slot; operations by slot files" in line
        assert main(["check", "server", str(client.base_url), "--json"]) == 0
        report = capsys.readouterr().out
        print("OUT", [(each["name"], each["outcome"]) for each in json.loads(report)["checks"]], file=sys.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        folder = Path(children[-1].cmdline()[-1]).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not children[-1].net_connections("inet")
        process.kill()
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, timeout=2)[1])
    assert not folder.exists()


def test_a_hybrid_in_a_split_file_passes_them_too(tmp_path):
    tiny_gguf(tmp_path, "qwen3.5", part_tensors=30, head_dim=64)  # a narrower one hardly heeds positions
    _, second = sorted(tmp_path.glob("*.gguf"))
    with serving(second, "--", *EXACT) as (client, line, _):
        assert "operations by slot files" in line
        assert main(["check", "server", str(client.base_url)]) == 0


def test_the_published_cases_agree_in_16_bits(published):
    spell, worst = Renderer.load(published[1]).vocabulary.token_bytes, 0
    with serving(published[1], "--", "-c", "1024", "-fa", "off", "-t", "1") as (client, _, _):
        for case in EXPECTED["cases"]:
            body = {"messages": EXPECTED["messages"], "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
            operations = {"drop_message": case["drop_message"], "reposition": case["reposition"]}
            reply = client.post("/v1/chat/completions", json=body | operations).raise_for_status().json()
            top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            wanted = dict(zip(map(spell, case["top_token_ids"]), case["top_logprobs"], strict=True))
            # The last two may change places with the next.
            worst = max(worst, *(abs(each["logprob"] - wanted[bytes(each["bytes"])]) for each in top[:18]))
    print("OUT conformance", worst)
    assert worst <= 0.02


def test_the_published_conversation_stays_exact_after_two_hundred_repositions(published):
    """Each of its last tokens is followed by one, which moves all but three of those before it."""
    model, file = published
    renderer = Renderer.load(file)
    tokens = list(renderer.render(EXPECTED["messages"]).tokens)
    tokens[3:3] = renderer.vocabulary.encode("one two " * 100).ids[:200]
    asked = request(tokens, [Operation(len(tokens) - 200 + n, ((n + 3, n + 4),), True) for n in range(200)])
    with started(file, "-c", "1024", "-ctk", "f16", "-ctv", "f16") as engine:
        error = error_of(model, asked, collect(submit(engine, asked), 600), 0.02)
    print("OUT 200", error)
    assert error <= 0.02


def test_check_model_says_what_a_file_will_get(tmp_path, capsys):
    _, file = tiny_gguf(tmp_path, "gemma 3", head_dim=32)
    command = ["check", "model", file, "--engine", "llamacpp", "--llama-server", str(Path(binary()).parent)]
    assert main([*command, "--", *EXACT]) == 0
    assert "A drop must spare the last 6 tokens" in capsys.readouterr().out
    assert main([*command, "--json", "--", *EXACT, "-fa", "on", "-ctk", "q4_0", "-ctv", "f16", "-np", "2"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["operations"], report["slots"], report["tokenizer"]) == ("refused", 2, "akv")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--llama-server /nowhere", "/nowhere is not a program. Install llama.cpp (`brew install"),
        ("-- --cache-reuse 256", "cannot be given --cache-reuse"),
        ("-- -ngl 99 --context_shift", "cannot be given --context-shift"),
        ("-- --host=0.0.0.0", "cannot be given --host"),
        ("-- --top-k 20", "each request says how to sample"),
        ("--threads 2", "llama-server has --threads, after a --"),
        ("--upstream http://localhost:1", "--upstream cannot go with --engine llamacpp"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_anything_starts(tiny, capsys, arguments, complaint):
    assert main(["serve", tiny, "--port=0", "--engine=llamacpp", *arguments.split()]) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "more", "complaint"),
    [
        ("tiny", "-- --no-such-flag", "llama-server did not start: invalid argument: --no-such-flag"),
        ("cut", "", "llama-server did not start: tensor"),
        ("folder", "", "needs a GGUF model"),
    ],
)
def test_a_start_that_fails_gives_the_cause(tiny, tiny_folder, tmp_path, capsys, model, more, complaint):
    (tmp_path / "cut.gguf").write_bytes(Path(tiny).read_bytes()[:-9000])
    model = {"tiny": tiny, "cut": tmp_path / "cut.gguf", "folder": tiny_folder}[model]
    assert main(["serve", str(model), "--port=0", "--engine=llamacpp", "--llama-server", binary(), *more.split()]) == 1
    assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_where_there_are_no_unix_sockets_its_port_is_local_and_needs_a_key(tiny, monkeypatch):
    monkeypatch.setattr(launch, "HAS_SOCKETS", False)
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "256")
    with started(tiny) as engine:
        url = engine.launched.server._client.base_url
        assert (url.host, engine.traits.window) == ("127.0.0.1", 2048)
        for path in ("/completion", "/slots/0?action=erase"):
            assert httpx.post(url.join(path), json={"prompt": [5]}, trust_env=False).status_code == 401
        assert collect(submit(engine, request([5, 6, 7])))


def test_the_window_is_sized_to_the_hosts_memory_unless_told(tmp_path, monkeypatch):
    shape = {"block_count": 32, "context_length": 262144, "full_attention_interval": 4}
    shape |= {"attention.head_count": 16, "attention.head_count_kv": 4, "attention.key_length": 256}
    header = read_header(find(write_gguf(tmp_path / "m.gguf", "a", {f"a.{key}": n for key, n in shape.items()})))
    monkeypatch.setattr("akv.system.memory.free_bytes", lambda: 4 * 2**30 + 10**6)
    assert flags.defaults("unused", header, ["-ngl", "0"])["LLAMA_ARG_CTX_SIZE"] == "65536"  # 32 KiB a token
    assert "LLAMA_ARG_CTX_SIZE" not in flags.defaults("unused", header, ["-c", "9000"])
    for free_gib, window in (4, "65536"), (4.5, "65536"), (2, "32768"):  # saved conversations suit only one window
        with monkeypatch.context() as patch:
            patch.setattr("akv.system.memory.free_bytes", lambda free_gib=free_gib: int(free_gib * 2**30) + 10**6)
            assert flags.defaults("unused", header, ["-ngl", "0"], tmp_path)["LLAMA_ARG_CTX_SIZE"] == window
    for device, is_ours in (
        ("BLAS: MKL (0 MiB, 0 MiB free)", True),
        ("MTL0: Apple M2 (10922 MiB, 10922 MiB free)", False),
    ):
        listing = subprocess.CompletedProcess([], 0, f"Available devices:\n  {device}\n".encode())
        monkeypatch.setattr(subprocess, "run", lambda *_, listing=listing, **__: listing)
        assert ("LLAMA_ARG_CTX_SIZE" in flags.defaults("unused", header, [])) == is_ours


def test_the_default_engine_suggests_this_one_for_a_quantised_file(tmp_path, caplog):
    tensors = {"output.weight": (np.zeros((1, 34), np.uint8), gguf.GGMLQuantizationType.Q8_0)}
    assert main(["serve", write_gguf(tmp_path / "m.gguf", "a", {}, tensors), "--port=0"]) == 1
    assert "--engine llamacpp runs them as they are" in caplog.text


@pytest.mark.parametrize("command", ["serve", "check model"])
def test_where_there_is_no_torch_a_gguf_is_pointed_to_this_engine(command):
    ran = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *command.split(), "m.gguf"], capture_output=True)
    assert b"Or add --engine llamacpp" in ran.stderr
