"""A real vLLM on the CPU, from the environment that `make vllm-setup` installs. Each takes gigabytes of memory."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from akv.system.cluster.connector.settings import vllm_flags

PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "TORCHDYNAMO_DISABLE": "1",  # or the first request for log-probabilities waits for a C++ compiler
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker runs in the engine's process, which starts sooner
}
# LFM2 and GLM-4 MoE Lite give the CPU's rotary kernel shapes that it gets wrong. The connector would refuse them.
PLAIN_ROTARY = '--compilation-config={"custom_ops": ["all", "-rotary_embedding"]}'


@dataclass
class Vllm:
    url: str
    process: subprocess.Popen
    log: Path

    def counter(self, name, labels=""):
        """Of its metrics, over the series that have these labels."""
        metrics = httpx.get(f"{self.url}/metrics", trust_env=False).text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*{labels}.*}} (.*)", metrics, re.MULTILINE)))

    def kill(self):
        """With its engine and workers, and no warning."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def started(model, *flags, log, store_bytes=2**28, port=0, env=None):
    """Serves in float32 on loopback. Later flags override earlier ones.

    `store_bytes=None` leaves the connector out. A tiny model needs `head_dim=32`, the least that vLLM's kernel takes.
    """
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    command = [PYTHON, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    command += [*(vllm_flags(store_bytes) if store_bytes is not None else ()), *flags]
    environment = os.environ | ENVIRONMENT | (env or {})
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    vllm = Vllm(f"http://127.0.0.1:{port}", process, log)
    try:
        deadline = time.monotonic() + 900
        while not _healthy(vllm.url):
            assert process.poll() is None, f"vLLM did not start; see {log}\n{_errors_in(log)}"
            assert time.monotonic() < deadline, f"vLLM hangs; see {log}"
            time.sleep(0.5)
        yield vllm
    finally:
        vllm.kill()


@contextlib.contextmanager
def routing(*flags):
    """vllm-router, hashing. Yields its address."""
    port, metrics_port = free_ports(2)
    command = [PYTHON.with_name("vllm-router"), "--host=127.0.0.1", f"--port={port}", "--log-level=error"]
    command += [f"--prometheus-port={metrics_port}", "--policy=consistent_hash", *flags]
    with subprocess.Popen(command) as router:
        try:
            while not _healthy(url := f"http://127.0.0.1:{port}"):
                assert router.poll() is None
                time.sleep(0.2)
            yield url
        finally:
            router.kill()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def path_with(folder):
    """A PYTHONPATH that also has this folder."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _errors_in(log):
    """The cause may lie several tracebacks before the end."""
    return "\n".join(line for line in log.read_text().splitlines() if "error:" in line.lower())


def _healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
