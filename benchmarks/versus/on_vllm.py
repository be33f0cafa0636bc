"""vLLM's CPU backend with AKV in front, and plain, under the same settings. Needs `make vllm-setup`."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from versus.servers import Akv, PlainVllm, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # vLLM emulates bfloat16 where the CPU has no instructions for it.
    dtype = "bfloat16" if re.search("avx512_bf16|amx_bf16| bf16", Path("/proc/cpuinfo").read_text()) else "float32"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--dtype", default=dtype, help="of weights and cache")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for vLLM")
    parser.add_argument("--vllm-python", default=Path(__file__).parents[2] / ".venv-vllm/bin/python", help="has vLLM")


@contextmanager
def akv(arguments: argparse.Namespace, *flags: str) -> Iterator[tuple[Akv, str]]:
    """With its first line. `flags` are vLLM's."""
    command = [sys.executable, "-m", "akv", "serve", arguments.model, "--port=0", "--quiet", "--engine=vllm"]
    command += [f"--dtype={arguments.dtype}", f"--vllm-python={arguments.vllm_python}", "--", "--enforce-eager", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=_environment(arguments)) as server:
        try:
            line = server.stdout.readline().strip()
            if not (url := re.search(r"http://[^/]+", line)):
                raise SystemExit("The server did not start.")
            yield Akv(url[0]), line
        finally:
            server.terminate()


@contextmanager
def plain(arguments: argparse.Namespace, *flags: str) -> Iterator[PlainVllm]:
    command = [str(arguments.vllm_python), "-P", "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += [f"--model={arguments.model}", f"--dtype={arguments.dtype}", "--enforce-eager", "--host=127.0.0.1"]
    command += ["--generation-config=vllm", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log", *flags]
    with running(command, environment=_environment(arguments)) as url:
        yield PlainVllm(url)


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    environment = {
        "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding would leave a core to vLLM's front end, which has little to do
        "OMP_NUM_THREADS": str(arguments.threads),
        "TORCHDYNAMO_DISABLE": "1",  # so that no turn waits for a compiler
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a worker in another process would compete with the engine's polling
        "OMP_WAIT_POLICY": "PASSIVE",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if (openmp := Path(arguments.vllm_python).parents[1] / "lib/libiomp5.so").exists():  # as vLLM's guide advises
        environment |= {"LD_PRELOAD": str(openmp), "KMP_BLOCKTIME": "1"}
    return os.environ | environment
