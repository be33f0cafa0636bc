"""`akv serve`: one model behind OpenAI's and Anthropic's APIs."""

import argparse
import contextlib
import ipaddress
import logging
import os
import socket
import sys

from akv.agent.language import Policy, PolicyError, load_policy
from akv.cli.errors import CommandError
from akv.cli.serve_flags import add_arguments

__all__ = ["EXTRA", "SUMMARY", "add_arguments", "run"]

SUMMARY = "Serve a model over HTTP, with drop and reposition."
EXTRA = "system"

_logger = logging.getLogger("akv.serve")

_SPILL_BYTES = 10 * 10**9


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("akv.requests").setLevel(logging.WARNING if arguments.quiet else logging.INFO)
    # Torch reads this as it is imported. Its spinning threads collapse when an agent's tools want a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if arguments.spill_size and not arguments.spill_dir:
        raise CommandError("--spill-size needs --spill-dir")
    try:
        policy = load_policy(arguments.policy)
    except PolicyError as error:
        raise CommandError(f"--policy: {error}") from error
    keys = _api_keys(arguments.api_key)
    with _listen(arguments.host, arguments.port) as listener:
        if not keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            _logger.warning("Listening on %s with no --api-key: anyone who can reach it can use it.", arguments.host)
        _serve(arguments, policy, keys, listener)
    return 0


def _serve(arguments: argparse.Namespace, policy: Policy, keys: list[str], listener: socket.socket) -> None:
    from akv.prompt import PromptError, Renderer
    from akv.prompt.replies import Replies
    from akv.system.api import Chat, read_defaults, run_server
    from akv.system.engine import ModelError, Worker, load_engine

    try:
        # Programs read the address from the first line of our output, so no library may print before it.
        with contextlib.redirect_stdout(sys.stderr):
            renderer = Renderer.load(arguments.model, arguments.date)
            replies = Replies(
                renderer, tool_call_parser=arguments.tool_call_parser, reasoning_parser=arguments.reasoning_parser
            )
            defaults = read_defaults(arguments.model)
            engine = load_engine(
                arguments.model,
                device=arguments.device,
                dtype=arguments.dtype,
                quantize=arguments.quantize,
                kernels=arguments.kernels,
                cache_tokens=arguments.kv_cache_tokens,
                threads=arguments.threads,
                stop_tokens=[*renderer.stop_tokens, *replies.stop_tokens, *defaults.stop_tokens],
                drop_aware_eviction=not arguments.disable_drop_aware_eviction,
                spill_dir=arguments.spill_dir,
                spill_bytes=arguments.spill_size or _SPILL_BYTES,
            )
    except (PromptError, ModelError) as error:
        raise CommandError(str(error)) from error
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    settings = f"{engine.description}; {replies.description}; policy {policy}"
    line = f"Serving {arguments.model} at http://{host}:{listener.getsockname()[1]}/v1 ({settings})"
    with contextlib.closing(Worker(engine)) as worker:
        try:
            chat = Chat(
                arguments.model,
                engine.window,
                renderer,
                worker,
                name=arguments.served_model_name,
                replies=replies,
                policy=policy,
                defaults=defaults,
                max_queue=arguments.max_queue,
            )
        except PolicyError as error:
            raise CommandError(f"--policy: {error}") from error
        run_server(chat, listener, lambda: print(line, flush=True), api_keys=keys, drain_s=arguments.drain_seconds)
        if not worker.alive:
            raise CommandError("the engine has died, for the reason logged above")


def _api_keys(given: list[str] | None) -> list[str]:
    if given is None:
        return [key.strip() for key in os.environ.get("AKV_API_KEY", "").split(",") if key.strip()]
    if not all(key.strip() for key in given):  # most likely a shell variable that was not set
        raise CommandError("--api-key is empty")
    return [key.strip() for key in given]


def _listen(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a taken one is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise CommandError(f"cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error
    # Connections inherit this. asyncio sets it only on its own sockets, and without it a token can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
