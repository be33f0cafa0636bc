"""From a model's name to an engine that has passed its checks: on a vLLM of our own, or on one that is running."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from akv.system.cluster.connector import settings
from akv.system.cluster.engine import VllmEngine
from akv.system.cluster.flags import check_flags, displacement, spans_machines
from akv.system.cluster.meeting import Expectation
from akv.system.cluster.process import VllmProcess
from akv.system.cluster.protocol import config_digest
from akv.system.cluster.upstream import Upstream
from akv.system.contract import ModelError

_FIND_MISSING = "import importlib.util as u; print(*(name for name in ('vllm', 'akv') if not u.find_spec(name)))"


@contextlib.contextmanager
def own_vllm(
    model: str,
    stop_tokens: Iterable[int],
    flags: Sequence[str] = (),
    *,
    python: str | None = None,
    store_bytes: int | None = None,
    quiet: bool = False,
) -> Iterator[VllmEngine]:
    """`flags` are vLLM's. Raises `ModelError`."""
    check_flags(flags)
    config, python = _read_config(model), python or sys.executable
    _check_python(python)
    refusal = settings.refusal(config) or displacement(flags)
    defaults = ["--disable-uvicorn-access-log", "--enable-prompt-tokens-details", *settings.model_flags(config)]
    flags = [*defaults, *flags, *(["--generation-config=vllm"] if refusal else settings.vllm_flags(store_bytes))]
    environment = {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_LOGGING_LEVEL": "WARNING"} if quiet else {})
    if not spans_machines(flags):  # or its processes would listen for one another on every interface
        environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with contextlib.closing(VllmProcess(python, model, flags, environment)) as process:
        process.wait_until_ready(process.url, process.socket_path)
        upstream = Upstream(process.url, process.key, process.socket_path)
        expected = Expectation(config_digest(config), refusal)
        with _engine("vLLM", upstream, expected, stop_tokens, lambda: process.alive) as engine:
            yield engine


def running_vllm(
    model: str,
    stop_tokens: Iterable[int],
    url: str,
    key: str | None = None,
    spell: Callable[[int], bytes] | None = None,
) -> contextlib.AbstractContextManager[VllmEngine]:
    """`url` is that of vLLM or of a router, without `/v1`. Raises `ModelError`."""
    config = _read_config(model)
    expected = Expectation(config_digest(config), settings.refusal(config), spell)
    return _engine(f"the upstream {url}", Upstream(url, key), expected, stop_tokens, lambda: True)


def _engine(
    name: str, upstream: Upstream, expected: Expectation, stop_tokens: Iterable[int], is_alive: Callable[[], bool]
) -> contextlib.closing[VllmEngine]:
    try:
        return contextlib.closing(VllmEngine(upstream, expected, stop_tokens, is_alive))
    except ModelError as error:
        raise ModelError(f"cannot use {name}: {error}") from error


def _read_config(model: str) -> dict[str, Any]:
    if Path(model).is_file():
        raise ModelError(f"the vLLM engine needs a Hugging Face name or a folder, and {model} is a file")
    try:
        path = cached_file(model, "config.json") or Path(model, "config.json")
        config: dict[str, Any] = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the config.json of {model}: {str(error).splitlines()[0]}") from error
    return config


def _check_python(python: str) -> None:
    try:
        found = subprocess.run([python, "-P", "-c", _FIND_MISSING], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not Python 3.11 or newer"
        raise ModelError(f"cannot run {python}: {cause}") from error
    if missing := found.stdout.split():
        raise ModelError(
            f"{python} lacks {' and '.join(missing)}. vLLM needs an environment of its own: in a checkout of AKV, run "
            f"`python -m venv vllm-env && vllm-env/bin/pip install vllm=={settings.TESTED_VLLM} .`, and add "
            "--vllm-python vllm-env/bin/python."
        )
