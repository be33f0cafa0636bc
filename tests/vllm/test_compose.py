"""examples/cluster without containers: each service's own command and health check, at its own loopback address."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.tiny import save_tiny_model
from tests.support.vllm_serving import PROBE, assert_same
from tests.support.wire import complete, connect

EXAMPLE = Path(__file__).parents[2] / "examples/cluster"
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """As Compose itself reads them, which needs no Docker engine."""
    if not shutil.which(COMPOSE[0]) or subprocess.run([*COMPOSE, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose, such as conda-forge's docker-compose")
    model = save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)
    given = {"MODEL": str(model), "AKV_API_KEY": "key", "STORE_BYTES": str(2**24)}
    given["VLLM_FLAGS"] = "--dtype float32 --enforce-eager"
    text = subprocess.check_output([*COMPOSE, "config", "--format=json"], cwd=EXAMPLE, env=os.environ | given)
    return json.loads(text)["services"]


def test_only_the_server_is_published_and_only_on_loopback(services):
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())]
    assert published == [("server", "127.0.0.1")]


def test_it_comes_up_and_stays_healthy_when_a_replica_dies(services, vllm_python, vllm_environment, tmp_path):
    network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
    addresses = {name: f"{network}.{number + 1}" for number, name in enumerate(services)}
    # `vllm serve` looks up a distribution named vllm, and the CPU build has another name.
    (found := tmp_path / "vllm-0.32.0+cpu.dist-info").mkdir()
    (found / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    environment = vllm_environment | {"no_proxy": "*"}
    environment["PATH"] = os.pathsep.join(map(os.path.dirname, [sys.executable, vllm_python]))
    environment["PATH"] += os.pathsep + os.defpath
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(EXAMPLE.parents[1] / "src")])

    def placed(name, words):
        text = "\n".join(words).replace("0.0.0.0", addresses[name]).replace("127.0.0.1", addresses[name])
        for other, address in addresses.items():
            text = text.replace(f"//{other}:", f"//{address}:")
        return text.split("\n")

    def is_healthy(name):
        command = placed(name, services[name]["healthcheck"]["test"][1:])
        return not subprocess.run(command, env=environment, capture_output=True).returncode

    def kill(name):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(running[name].pid, signal.SIGKILL)
        running[name].wait()

    def answers():
        fields = {"drop_message": {"2": [1]}, "reposition": [2], "max_tokens": 3, **PROBE}
        return [complete(client, **fields, prompt_cache_key=f"agent {number}") for number in range(16)]

    running = {}
    with contextlib.ExitStack() as stack:
        for names in ["replica1", "replica2"], ["router"], ["server"]:
            for name in names:
                assert not is_healthy(name)
                assert services[name].get("depends_on", {}).keys() <= running.keys()
                own = {key: value for key, value in services[name].get("environment", {}).items() if value}
                command = placed(name, services[name]["command"])
                command += [f"--prometheus-host={addresses[name]}"] * (name == "router")
                running[name] = subprocess.Popen(command, env=environment | own, start_new_session=True)
                stack.callback(kill, name)
            while not all(map(is_healthy, names)):
                assert [running[name].poll() for name in names] == [None] * len(names)
                time.sleep(2)

        client = stack.enter_context(connect(f"http://{addresses['server']}:8000"))
        assert client.get("/v1/models").status_code == 401
        client.headers["Authorization"] = "Bearer key"
        wanted = answers()
        kill("replica1")
        for ours, theirs in zip(answers(), wanted, strict=True):
            assert_same(ours, theirs)
        with connect(f"http://{addresses['router']}:30000") as router:
            while router.get("/health").is_success:
                time.sleep(1)
        time.sleep(5)  # for the server's own heartbeat
        assert [name for name in services if not is_healthy(name)] == ["replica1"]
