"""`akv serve`: one model behind OpenAI's and Anthropic's APIs."""

import argparse
import contextlib
import datetime
import logging
import os
import socket
import sys
from collections.abc import Callable

from akv.agent.language import Policy, PolicyError, load_policy
from akv.cli.errors import CommandError

SUMMARY = "Serve a model over HTTP, with drop and reposition."
EXTRA = "system"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_integer(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    parser.add_argument(
        "--policy",
        default="full",
        help="what to drop from requests that bring no operations: auto, rolling:keep=12, a TOML file... "
        "(default: %(default)s, which drops nothing)",
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="what replies call the model (default: MODEL)")
    parser.add_argument("--tool-call-parser", metavar="FAMILY", help="how calls are written (default: the template's)")
    parser.add_argument("--reasoning-parser", metavar="FAMILY", help="how reasoning is written (default: the same)")
    parser.add_argument(
        "--date",
        type=datetime.date.fromisoformat,
        metavar="YYYY-MM-DD",
        help="the date that a template prints in a stable rendering (default: the day the server starts)",
    )
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto is cuda where it works (default: auto)"
    )
    parser.add_argument("--quantize", choices=("int8",), help="store the weights in 8 bits, on the CPU")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float32"),
        default="bfloat16",
        help="how weights and cache are stored (default: %(default)s)",
    )
    parser.add_argument("--kv-cache-tokens", type=_integer(1), metavar="N", help="how many tokens the cache holds")
    parser.add_argument(
        "--kernels",
        choices=("auto", "native", "torch"),
        default="auto",
        help="auto is native where it compiles, otherwise torch (default: %(default)s)",
    )
    parser.add_argument("--threads", type=_integer(1), metavar="N", help="how many threads compute")
    parser.add_argument(
        "--disable-drop-aware-eviction",
        action="store_true",
        help="keep a conversation's dropped entries as long as its active ones, for comparison",
    )


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(name)s: %(message)s")
    # Torch reads this as it is imported. Its spinning threads collapse when an agent's tools want a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        policy = load_policy(arguments.policy)
    except PolicyError as error:
        raise CommandError(f"--policy: {error}") from error
    with _listen(arguments.host, arguments.port) as listener:
        _serve(arguments, policy, listener)
    return 0


def _serve(arguments: argparse.Namespace, policy: Policy, listener: socket.socket) -> None:
    from akv.prompt import PromptError, Renderer
    from akv.prompt.replies import Replies
    from akv.system.api import Chat, run_server
    from akv.system.engine import ModelError, Worker, load_engine

    try:
        # Programs read the address from the first line of our output, so no library may print before it.
        with contextlib.redirect_stdout(sys.stderr):
            renderer = Renderer.load(arguments.model, arguments.date)
            replies = Replies(
                renderer, tool_call_parser=arguments.tool_call_parser, reasoning_parser=arguments.reasoning_parser
            )
            engine = load_engine(
                arguments.model,
                device=arguments.device,
                dtype=arguments.dtype,
                quantize=arguments.quantize,
                kernels=arguments.kernels,
                cache_tokens=arguments.kv_cache_tokens,
                threads=arguments.threads,
                stop_tokens=[*renderer.stop_tokens, *replies.stop_tokens],
            )
    except (PromptError, ModelError) as error:
        raise CommandError(str(error)) from error
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    settings = f"{engine.description}; {replies.description}; policy {policy}"
    line = f"Serving {arguments.model} at http://{host}:{listener.getsockname()[1]}/v1 ({settings})"
    with contextlib.closing(Worker(engine)) as worker:
        chat = Chat(
            arguments.model,
            engine.window,
            renderer,
            worker,
            name=arguments.served_model_name,
            replies=replies,
            policy=policy,
            cache_tokens=engine.scheduler.cache.capacity,
        )
        run_server(chat, listener, on_ready=lambda: print(line, flush=True))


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


def _integer(least: int, most: int | None = None) -> Callable[[str], int]:
    def integer(text: str) -> int:
        value = int(text)
        if value < least or (most is not None and value > most):
            raise argparse.ArgumentTypeError(f"must be at least {least}" + (f" and at most {most}" if most else ""))
        return value

    return integer
