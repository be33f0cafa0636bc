"""The two servers behind one interface, and timed in one way: by the client, on a stream."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from akv.prompt import Renderer

Messages = Sequence[dict[str, Any]]

NGRAMS = (  # llama.cpp's --spec-type
    "ngram-simple",
    "ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16",
    "ngram-map-k",
    "ngram-mod",
)


@dataclass(frozen=True, slots=True)
class Timing:
    computed_tokens: int
    output_tokens: int
    first_token_s: float
    whole_s: float
    last_event: Any = None
    text: str = ""


@dataclass(frozen=True, slots=True)
class Akv:
    url: str

    def ask(self, messages: Messages, output_tokens: int, **fields: Any) -> Timing:
        body = {"messages": messages, "max_tokens": output_tokens, "stream_options": {"include_usage": True}} | fields
        lines: list[bytes] = []
        last, *seconds = _stream(f"{self.url}/v1/chat/completions", body, b'"delta"', lines)
        computed_tokens = last["usage"]["prompt_tokens_details"]["computed_tokens"]
        return Timing(computed_tokens, last["usage"]["completion_tokens"], *seconds, last, _text_of(lines))


@dataclass(frozen=True, slots=True)
class PlainVllm:
    url: str

    def ask(self, messages: Messages, output_tokens: int) -> Timing:
        body = {"messages": messages, "max_tokens": output_tokens, "stream_options": {"include_usage": True}}
        lines: list[bytes] = []
        last, *seconds = _stream(f"{self.url}/v1/chat/completions", body, b'"delta"', lines)
        usage = last["usage"]
        computed_tokens = usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Timing(computed_tokens, usage["completion_tokens"], *seconds, last, _text_of(lines))


@dataclass(frozen=True, slots=True)
class Peer:
    """It is sent our tokens, so both sides compute the same prompt, and the peer is spared rendering it."""

    url: str
    renderer: Renderer

    def ask(self, messages: Messages, output_tokens: int, **fields: Any) -> Timing:
        return self.complete(self.renderer.render(messages, stable=True).tokens, output_tokens, **fields)

    def complete(self, tokens: list[int], output_tokens: int, **fields: Any) -> Timing:
        body = {"prompt": tokens, "n_predict": output_tokens} | fields
        last, *seconds = _stream(f"{self.url}/completion", body, first_token_has=b'"tokens_predicted"')
        return Timing(last["timings"]["prompt_n"], last["timings"]["predicted_n"], *seconds)


def post(url: str, body: bytes) -> BinaryIO:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", "AKV-Render": "stable"})
    try:
        return urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{url} answered {error.code}: {error.read().decode()}") from error


def _stream(
    url: str, body: dict[str, Any], first_token_has: bytes, lines: list[bytes] | None = None
) -> tuple[Any, float, float]:
    """The last event, and the seconds to the first token and to the end. It parses little, as it shares the cores."""
    encoded = json.dumps({"stream": True, "temperature": 0, "ignore_eos": True} | body).encode()
    first_token_s, last, started = None, b"", time.perf_counter()
    with post(url, encoded) as response:
        for line in response:
            if line.startswith(b"data: {"):
                last = line
                if lines is not None:
                    lines.append(line)
                if first_token_s is None and first_token_has in line:
                    first_token_s = time.perf_counter() - started
    whole_s = time.perf_counter() - started
    if first_token_s is None or "error" in (event := json.loads(last.removeprefix(b"data: "))):
        raise SystemExit(f"{url} ended its stream with {last!r}")
    return event, first_token_s, whole_s


def _text_of(lines: Sequence[bytes]) -> str:
    events = (json.loads(line.removeprefix(b"data: ")) for line in lines)
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


@contextmanager
def running(
    command: list[str], last_flags: Sequence[str] = (), environment: dict[str, str] | None = None
) -> Iterator[str]:
    """Starts a server on a free port, and gives its address once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*command, "--port", str(port), *last_flags], stdout=log, stderr=log, env=environment
        ) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(
                        f"{' '.join(command)} did not start:\n{log.read()[-2000:].decode('utf-8', 'replace')}"
                    )
                time.sleep(0.1)
            yield url
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False
