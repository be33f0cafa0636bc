"""vLLM's HTTP, as far as we use it, with a router in front: a conversation's key picks one of `replicas`.

`main` takes the command line of vLLM's server.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

import numpy as np

from akv.system.cluster.handover import DECODER
from akv.system.cluster.protocol import FIELD, RECEIPT, SALT_PREFIX, Probe, config_digest, read_request
from tests.support.replica import Literal, MissError, Replica, choose

BLOCK_TOKENS = 4


class FakeVllm(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, socket_path=None):
        self.address_family = socket.AF_UNIX if socket_path else socket.AF_INET
        super().__init__(socket_path or ("127.0.0.1", 0), _Handler)
        self.url = None if socket_path else f"http://127.0.0.1:{self.server_address[1]}"
        self.lock = threading.RLock()
        self.reset()

    def reset(self, *replicas, key=None, are_ranks=False, drafts=False, loses=(), decoder=None, salts=True):
        """A replica that is None lacks the connector. Ranks go by their own header, and without it take turns.

        `loses` are fields that the router leaves out. With a `decoder`, the replicas only prefill. Without
        `salts` the prefix cache goes by tokens alone.
        """
        self.drafts, self.loses, self.decoder, self.prefixes = drafts, loses, decoder, set()
        self.replicas, self.key, self.are_ranks = list(replicas) or [Replica()], key, are_ranks
        self.bodies, self.is_down, self.aborted, self.salts = [], False, threading.Event(), salts
        self.before_request = lambda body: None
        self.before_token = lambda number: None  # may raise ConnectionError

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@contextlib.contextmanager
def serving():
    with FakeVllm() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    @property
    def disable_nagle_algorithm(self):
        return self.server.address_family == socket.AF_INET

    def log_message(self, *_):
        pass

    def do_GET(self):
        """As vllm-router, which is not healthy if any replica is dead."""
        is_down = self.server.is_down or (self.path == "/health" and "dead" in self.server.replicas)
        self._answer(503 if is_down else 200, {"data": [{"id": "maker/model", "max_model_len": 2048}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = {name: value for name, value in body.items() if name not in server.loses}
        server.bodies.append(body)
        server.before_request(body)
        number = zlib.crc32(self.headers["X-Session-ID"].encode()) % len(server.replicas)
        if server.are_ranks:
            number = int(self.headers.get("X-data-parallel-rank", len(server.bodies) % len(server.replicas)))
        if server.is_down or number >= len(server.replicas):
            return self._answer(503 if server.is_down else 400, {"error": {"message": "no such worker"}})
        if server.replicas[number] == "dead":
            return self._answer(502, {})
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self._answer(401, {"error": "Unauthorized"})
        if body.get("cache_salt") == "" or (server.drafts and (body.get("logit_bias") or body.get("min_p"))):
            return self._answer(400, {"error": {"message": "not supported"}})
        replica, params = server.replicas[number], body.get("kv_transfer_params")
        if server.decoder:  # the router has overwritten them
            params = "vllm_xargs" in body and {FIELD: json.loads(body["vllm_xargs"][FIELD])}
        if not params and not body.get("stream"):
            tokens = list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]
            return self._answer(200, {"choices": [{"prompt_token_ids": tokens}], "system_fingerprint": "vllm-0.0-1f"})
        message = read_request(params) if params else None
        if isinstance(message, Probe):
            with server.lock:
                params = replica and replica.ledger.report(message).params()
                if server.decoder:
                    params = (params or {}) | {DECODER: server.decoder.ledger.report(Probe()).params()}
            return self._answer(200, {"choices": [{"finish_reason": "length"}], "kv_transfer_params": params})
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            with server.lock:
                if replica and message:
                    last = self._generate(replica.generate(message, body), message.max_tokens, body, f"{RECEIPT}0")
                else:
                    last = self._generate_plainly(number, body)
        except MissError:
            last = {"error": {"message": "Internal server error", "code": 500}}
        self._send(last)
        self._chunk(b"data: [DONE]\n\n")
        self._chunk(b"")

    def _generate_plainly(self, number, body):
        """With a prefix cache of whole blocks."""

        def tokens():
            state, random, output = Literal(), np.random.default_rng(body.get("seed")), []
            while True:
                logprobs = state.append(output[-1:] or prompt)
                output.append(choose(logprobs, body, random, prompt, output))
                yield output[-1], logprobs

        prompt, salt, known = body["prompt"], body.get("cache_salt", ""), self.server.prefixes
        assert "kv_transfer_params" in body or not salt.startswith(SALT_PREFIX)
        owner = number, self.server.salts and salt
        prefixes = {(*owner, *prompt[:stop]) for stop in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS)}
        details = {"cached_tokens": BLOCK_TOKENS * len(prefixes & known)}
        known |= prefixes
        self._send(self._generate(tokens(), body["max_tokens"], body, None))
        return {"choices": [], "usage": {"prompt_tokens_details": details}}

    def _generate(self, tokens, max_tokens, body, receipt):
        """Returns the last event, which is sent once the entries are in the store."""
        with contextlib.closing(tokens):
            for number, (token, logprobs) in enumerate(tokens):
                self.server.before_token(number)
                if token in body.get("stop_token_ids", ()) or number + 1 == max_tokens:
                    return _event(token, logprobs, body, "stop", receipt)
                try:
                    with contextlib.suppress(BlockingIOError):
                        if not self.connection.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK):
                            raise ConnectionError
                    self._send(_event(token, logprobs, body, None, None))
                except ConnectionError:  # a client that leaves with events unread resets the connection
                    self.server.aborted.set()
                    raise

    def _answer(self, status, content):
        encoded = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def _send(self, event):
        self._chunk(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


def _event(token, logprobs, body, finish_reason, stop_reason):
    choice = {"text": "\u2028\x85", "token_ids": [token], "finish_reason": finish_reason, "stop_reason": stop_reason}
    if body.get("logprobs") is not None and logprobs is not None:
        top = {f"token_id:{each}": logprobs[each] for each in [token, *np.argsort(-logprobs)[: body["logprobs"]]]}
        choice["logprobs"] = {"token_logprobs": [logprobs[token]], "top_logprobs": [top]}
    return {"choices": [choice]}


def main():
    model, flags = sys.argv[1].removeprefix("--model="), sys.argv[2:]
    print(json.dumps({"pid": os.getpid(), "flags": flags, "host_ip": os.environ.get("VLLM_HOST_IP")}), flush=True)
    if "--fail" in flags:
        print("(EngineCore) ERROR ValueError: No available memory for the cache blocks.", file=sys.stderr)
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    server = FakeVllm(flags[-1].removeprefix("--uds="))
    config = config_digest(json.loads(Path(model, "config.json").read_bytes()))
    server.reset(Replica(config=config) if "AKVConnector" in str(flags) else None, key=os.environ["VLLM_API_KEY"])
    server.serve_forever()
