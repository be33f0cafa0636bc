"""Starting, watching and stopping a vLLM of our own, which here is a fake, and `akv serve` in front of one."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from akv import cli
from akv.system import launch_server
from akv.system.cluster.launch import own_vllm, running_vllm
from akv.system.cluster.protocol import config_digest
from akv.system.contract import ModelError
from tests.support.replica import CONFIG, Replica
from tests.support.wire import complete, connect, post


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python whose `vllm` is the fake."""
    folder = tmp_path_factory.mktemp("environment")
    (server := folder / "vllm/entrypoints/launchers/api_server").mkdir(parents=True)
    (server / "entry.py").write_text("from tests.support.fake_vllm import main\nmain()")
    root = Path(__file__).parents[3]
    (script := folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH="{folder}:{root}:{root}/src" exec "{sys.executable}" "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


def test_it_runs_with_the_connector_and_ends_with_us(model, python, capsys):
    with own_vllm(model, (), ["-tp", "2"], python=python, store_bytes=1234) as worker:
        assert worker.alive
    started = json.loads(capsys.readouterr().err.splitlines()[0])
    assert not psutil.pid_exists(started["pid"])
    assert "-tp" in started["flags"]
    transfer = json.loads(started["flags"][started["flags"].index("--kv-transfer-config") + 1])
    assert (transfer["kv_load_failure_policy"], transfer["kv_connector_extra_config"]) == (
        "fail",
        {"store_bytes": 1234},
    )


@pytest.mark.parametrize("temporary", ["", "long" * 30], ids=["usual", "too long for a socket"])
def test_no_other_user_can_reach_it_or_read_its_key(model, python, monkeypatch, tmp_path, temporary):
    if temporary:
        (tmp_path / temporary).mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / temporary))
    with own_vllm(model, (), python=python):
        vllm = next(each for each in psutil.Process().children(recursive=True) if each.cmdline()[1:2] == ["-P"])
        assert vllm.net_connections("inet") == []
        (folder,) = {Path(each.laddr).parent for each in vllm.net_connections("unix")}
        assert (folder.stat().st_mode & 0o777, str(folder)) == (0o700, vllm.environ()["VLLM_RPC_BASE_PATH"])
        assert vllm.environ()["VLLM_API_KEY"] not in " ".join(vllm.cmdline() + vllm.parent().cmdline())
    assert not folder.exists()


@pytest.mark.parametrize(
    ("flags", "address"),
    [
        ([], "127.0.0.1"),
        (["--distributed-executor-backend", "mp", "--nnodes=1"], "127.0.0.1"),
        (["--distributed_executor_backend=ray"], None),
        (["-n", "2"], None),
    ],
)
def test_its_processes_meet_on_loopback_unless_they_span_machines(model, python, capsys, flags, address):
    with own_vllm(model, (), flags, python=python):
        pass
    assert json.loads(capsys.readouterr().err.splitlines()[0])["host_ip"] == address


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        ({"alibi": True}, [], "it uses ALiBi"),
        (CONFIG, ["--kv_offloading_size=4"], "--kv-offloading-size takes the place"),
    ],
)
def test_where_the_connector_is_known_to_be_of_no_use_it_is_left_out(tmp_path, python, capsys, config, flags, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with own_vllm(str(tmp_path), (), flags, python=python) as worker:
        assert f"no operations, so auto rebuilds its view: {reason}" in worker.traits.description
    assert "AKVConnector" not in capsys.readouterr().err


def test_a_failure_to_start_gives_vllms_own_first_cause(model, python):
    with pytest.raises(ModelError, match=r"^vLLM did not start: No available memory for the cache blocks\.$"):
        own_vllm(model, (), ["--fail"], python=python).__enter__()


def test_all_that_it_started_ends_when_we_are_killed(tmp_path):
    keeper = Path(cli.__file__).parents[1] / "system/remote/keeper.py"
    command = [sys.executable, "-I", keeper, tmp_path, "sh", "-c", "sleep 600 & echo started; wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        # This closes its stdin, as our death would, and reads until the last process that has its stdout is gone.
        process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    assert not tmp_path.exists()


def test_without_torch_it_serves_through_vllm_and_exits_when_that_dies(tiny_folder, python):
    hide_torch = "import sys; sys.modules['torch'] = None; from akv.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", hide_torch, "serve", tiny_folder, "--port=0", "--quiet", "--engine=vllm"]
    command += ["--dtype=float32", "--vllm-python", python, "--", "--enforce-eager"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line, started = process.stdout.readline(), json.loads(process.stderr.readline())
            assert {"--dtype=float32", "--enforce-eager"} <= set(started["flags"])
            with connect(re.search(r"http://[^/]+", line)[0]) as client:
                fields = {"drop_message": {"2": [1]}, "reposition": [2], "max_tokens": 40}
                reply = complete(client, **fields, response_format={"type": "json_object"}, seed=1)
                assert reply["choices"][0]["message"]["content"].startswith("{")
                details = complete(client, **fields)["usage"]["prompt_tokens_details"]
                assert (details["computed_tokens"], details["drop_skipped_tokens"]) == (1, 14)
                assert post(client, max_tokens=2048).json()["error"]["code"] == "context_length_exceeded"
                assert "akv_cache_resident_tokens 0.0" not in client.get("/metrics").text
                assert client.get("/health").status_code == 200
            os.kill(started["pid"], signal.SIGKILL)
            assert "the engine has died" in process.communicate(timeout=60)[1]
            assert process.returncode == 1
        finally:
            process.kill()


def test_an_upstreams_key_is_asked_for_and_sent(fake, model):
    fake.reset(Replica(config=config_digest(CONFIG)), key="secret")
    with pytest.raises(ModelError, match=f"cannot use the upstream {fake.url}: .*--upstream-key"):
        running_vllm(model, (), fake.url, "wrong")
    with running_vllm(model, (), fake.url, "secret") as worker:
        assert worker.traits.window == 2048


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        (CONFIG, ["--override_generation_config.top_k=1"], "--override-generation-config: it would change"),
        (CONFIG, ["--host", "0.0.0.0"], "--host: AKV starts vLLM on a socket"),
        (CONFIG, [], "cannot run .*none: No such file"),
    ],
)
def test_what_cannot_work_is_refused_before_vllm_starts(tmp_path, config, flags, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=reason):
        own_vllm(str(tmp_path), (), flags, python=str(tmp_path / "none")).__enter__()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--engine=vllm", "--spill-dir=x"], "--spill-dir has no meaning with --engine vllm: idle"),
        (["--upstream=http://127.0.0.1:1/v1/", "--dtype=float32"], "--dtype has no meaning with --upstream"),
        (["--upstream=http://127.0.0.1:1", "--engine=embedded"], "cannot go with"),
        (["--store-size=1GB"], "--store-size needs --engine vllm"),
        (["--upstream-key=k"], "--upstream-key needs --upstream"),
        (["--quiet", "--", "--enforce-eager"], "(--enforce-eager) needs --engine vllm"),
    ],
)
def test_a_flag_of_another_engine_is_refused(capsys, flags, complaint):
    assert cli.main(["serve", "no/model", *flags]) == 1
    assert complaint in capsys.readouterr().err


def test_the_originals_tp_size_goes_to_vllm(monkeypatch):
    monkeypatch.setattr(cli, "main", " ".join)
    command = launch_server.main(["--model-path", "m", "--tp-size", "4", "--port", "1", "--", "--model-impl=auto"])
    assert command == "serve m --engine=vllm --port 1 -- --tensor-parallel-size=4 --model-impl=auto"
    assert launch_server.main(["--model-path", "m", "--tp-size", "1"]) == "serve m"
