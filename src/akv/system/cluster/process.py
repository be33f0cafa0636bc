"""A vLLM of our own, on loopback: started, watched and stopped."""

import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from akv.system.request import ModelError

_SERVER = "vllm.entrypoints.launchers.api_server.entry"  # `vllm serve` fails in builds that have another name
_HOST = "127.0.0.1"
_POLL_S = 0.25
_LAST_LINES_S = 5
_COMPLAINT = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): (\S.*)|(No module named .*)")
# What vLLM's outer processes say once an inner one has given the cause.
_ECHO = re.compile(r"initialization failed|See root cause|See stack trace|EngineDeadError| WARNING ")


class VllmProcess:
    """Its log goes to our stderr. It answers only to `key`, since other users of the machine can reach loopback."""

    def __init__(self, python: str, model: str, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        """`environment` has defaults, which our own variables override."""
        with socket.create_server((_HOST, 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{_HOST}:{port}"
        self.key = secrets.token_hex(16)
        self._complaint = ""
        # -P: a folder of the user's named `vllm` must not be imported because it is the working directory.
        command = [python, "-P", "-m", _SERVER, f"--model={model}", *flags]
        self._keeper = subprocess.Popen(
            [
                sys.executable,
                "-I",
                Path(__file__).with_name("keeper.py"),
                *command,
                f"--host={_HOST}",
                f"--port={port}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**environment, **os.environ, "VLLM_API_KEY": self.key},
            start_new_session=True,  # Ctrl-C is for us to act on
        )
        self._relay = threading.Thread(target=self._relay_log, name="akv-vllm-log", daemon=True)
        self._relay.start()

    @property
    def alive(self) -> bool:
        return self._keeper.poll() is None

    def wait_until_ready(self) -> None:
        """For as long as it takes, which may include a download. Raises `ModelError` if vLLM exits."""
        with httpx.Client(timeout=2, trust_env=False) as client:
            while self.alive:
                try:
                    if client.get(f"{self.url}/health").is_success:
                        return
                except httpx.TransportError:
                    pass
                time.sleep(_POLL_S)
        self._relay.join(_LAST_LINES_S)
        raise ModelError(f"vLLM did not start: {self._complaint or f'it exited with status {self._keeper.wait()}'}")

    def close(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()
        self._relay.join(_LAST_LINES_S)

    def _relay_log(self) -> None:
        assert self._keeper.stdout
        with self._keeper.stdout as log:
            for raw in log:
                line = raw.decode(errors="replace")
                if (complaint := _COMPLAINT.search(line)) and not _ECHO.search(line):
                    self._complaint = (complaint[1] or complaint[2]).strip()
                sys.stderr.write(line)
