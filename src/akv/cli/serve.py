"""`akv serve`: one model behind OpenAI's and Anthropic's APIs."""

import argparse
import contextlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from akv.agent.language import Policy, PolicyError, load_policy
from akv.cli.serve_flags import add_arguments, engine_of
from akv.errors import UserError

if TYPE_CHECKING:
    from akv.prompt import Renderer
    from akv.system.contract import Engine

__all__ = ["EXTRA", "SUMMARY", "add_arguments", "run"]

SUMMARY = "Serve a model over HTTP, with drop and reposition."

_logger = logging.getLogger("akv.serve")
_OWN_ADDRESSES = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}  # a browser cannot open "any address"


def _extra(arguments: argparse.Namespace) -> str:
    return "system" if engine_of(arguments) == "embedded" else "proxy"


EXTRA = _extra


def run(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for name in ("akv.requests", "akv.system.model.loading.footprint"):
        logging.getLogger(name).setLevel(logging.WARNING if arguments.quiet else logging.INFO)
    if engine_of(arguments) == "embedded":  # vLLM would inherit it
        # Torch reads this as it is imported. Its spinning threads collapse when an agent's tools want a core.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if arguments.spill_size and not arguments.spill_dir and engine_of(arguments) == "embedded":
        raise UserError("--spill-size needs --spill-dir")
    try:
        policy = load_policy(arguments.policy)
    except PolicyError as error:
        raise UserError(f"--policy: {error}") from error
    keys = _api_keys(arguments.api_key)
    with _listen(arguments.host, arguments.port) as listener:
        if not keys and not _is_loopback(listener):
            _logger.warning("Listening on %s with no --api-key: anyone who can reach it can use it.", arguments.host)
        _serve(arguments, policy, keys, listener)
    return 0


def _serve(arguments: argparse.Namespace, policy: Policy, keys: list[str], listener: socket.socket) -> None:
    from akv.prompt import PromptError
    from akv.prompt.replies import Replies
    from akv.system.api import Access, Chat, ConversationRecorder, read_defaults, run_server
    from akv.system.contract import ModelError

    with contextlib.ExitStack() as stack:
        if recorder := arguments.record and ConversationRecorder(arguments.record, arguments.model):
            stack.callback(recorder.close)
        try:
            # Programs read the address from the first line of our output, so no library may print before it.
            with contextlib.redirect_stdout(sys.stderr):
                renderer, start_engine = _prepare(arguments, stack)
                complaints = renderer.try_out(stable=policy.name != "full")
                replies = Replies(
                    renderer, tool_call_parser=arguments.tool_call_parser, reasoning_parser=arguments.reasoning_parser
                )
                for complaint in [*complaints, *replies.complaints()]:
                    _logger.warning("%s", complaint)
                defaults = read_defaults(arguments.model)
                stop_tokens = [*renderer.stop_tokens, *replies.stop_tokens, *defaults.stop_tokens]
                engine = stack.enter_context(start_engine(stop_tokens))
            chat = Chat(
                arguments.model,
                renderer,
                engine,
                name=arguments.served_model_name,
                replies=replies,
                policy=policy,
                defaults=defaults,
                max_queue=arguments.max_queue,
                spill_dir=arguments.spill_dir and arguments.spill_dir.expanduser(),
            )
            stack.callback(chat.planner.close)
        except (PromptError, ModelError) as error:
            raise UserError(str(error)) from error
        except PolicyError as error:
            raise UserError(f"--policy: {error}") from error
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        port = listener.getsockname()[1]
        settings = f"{engine.traits.description}; {replies.description}; policy {policy}"
        line = f"Serving {arguments.model} at http://{host}:{port}/v1 ({settings})"
        hosts = [arguments.host, *arguments.allow_host]
        access = Access(keys, origins=arguments.allow_origin, hosts=hosts, on_loopback=_is_loopback(listener))
        link = f"http://{_OWN_ADDRESSES.get(host, host)}:{port}/" + (
            access.page_token and f"#token={access.page_token}"
        )
        # In one write, since a program may close the pipe once it has the first line.
        announce = partial(print, f"{line}\nWatch it at {link}\n", end="", flush=True)
        run_server(chat, listener, announce, access=access, recorder=recorder, drain_s=arguments.drain_seconds)
        if not engine.alive:
            raise UserError("the engine has died, for the reason logged above")


def _prepare(
    arguments: argparse.Namespace, stack: contextlib.ExitStack
) -> "tuple[Renderer, Callable[[list[int]], contextlib.AbstractContextManager[Engine]]]":
    """The renderer, and a way to start the engine once the stop tokens are known."""
    from akv.prompt import Renderer

    if (engine := engine_of(arguments)) != "llamacpp":
        if engine == "embedded":
            suggest_llamacpp(arguments.model)
        renderer = Renderer.load(arguments.model, arguments.date)
        return renderer, partial(_embedded, arguments) if engine == "embedded" else partial(
            _on_vllm, arguments, renderer
        )

    from akv.prompt.tokens.borrowed import agreeing_tokenizer
    from akv.system.llamacpp.engine import LlamaEngine
    from akv.system.llamacpp.launch import launch

    options = {"binary": arguments.llama_server, "spill_dir": arguments.spill_dir, "spill_bytes": arguments.spill_size}
    launched = stack.enter_context(launch(arguments.model, arguments.engine_flags or (), **options))
    tokenizer, doubt = agreeing_tokenizer(launched.header, launched.server.tokenize)
    if doubt:
        _logger.warning("Text is split by llama-server, since %s.", doubt)
    renderer = Renderer(tokenizer, arguments.date, launched.server.tokenize if doubt else None)
    ends, spell = launched.header.end_tokens, renderer.vocabulary.token_bytes
    return renderer, lambda stops: contextlib.closing(LlamaEngine(launched, [*stops, *ends], spell))


def suggest_llamacpp(model: str) -> None:
    from akv import gguf

    with contextlib.suppress(Exception):  # loading will say what is wrong with the name
        if (source := gguf.find(model)) and gguf.read_header(source).is_quantised:
            _logger.warning("The embedded engine widens quantised weights. --engine llamacpp runs them as they are.")


@contextlib.contextmanager
def _embedded(arguments: argparse.Namespace, stop_tokens: list[int]) -> Iterator["Engine"]:
    from akv.system.embedded.engine import EmbeddedEngine
    from akv.system.model.load import load_engine

    loop = load_engine(
        arguments.model,
        device=arguments.device or "auto",
        dtype=arguments.dtype or "bfloat16",
        quantize=arguments.quantize,
        kernels=arguments.kernels or "auto",
        cache_tokens=arguments.kv_cache_tokens,
        threads=arguments.threads,
        stop_tokens=stop_tokens,
        drop_aware_eviction=not arguments.disable_drop_aware_eviction,
        spill_dir=arguments.spill_dir,
        spill_bytes=arguments.spill_size,
        drafts=not arguments.no_drafts,
    )
    with contextlib.closing(EmbeddedEngine(loop)) as engine:
        yield engine


@contextlib.contextmanager
def _on_vllm(arguments: argparse.Namespace, renderer: "Renderer", stop_tokens: list[int]) -> Iterator["Engine"]:
    from akv.system.cluster.launch import own_vllm, running_vllm

    if arguments.upstream:
        key = (arguments.upstream_key or os.environ.get("AKV_UPSTREAM_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("the upstream's key has a character that a header cannot carry")
        starting = running_vllm(arguments.model, stop_tokens, arguments.upstream, key, renderer.vocabulary.token_bytes)
    else:
        flags = [*([f"--dtype={arguments.dtype}"] if arguments.dtype else []), *(arguments.engine_flags or ())]
        python, size = arguments.vllm_python, arguments.store_size
        starting = own_vllm(arguments.model, stop_tokens, flags, python=python, store_bytes=size, quiet=arguments.quiet)
    with starting as engine:
        yield engine


def _api_keys(given: list[str] | None) -> list[str]:
    if given is None:
        return [key.strip() for key in os.environ.get("AKV_API_KEY", "").split(",") if key.strip()]
    if not all(key.strip() for key in given):  # most likely a shell variable that was not set
        raise UserError("--api-key is empty")
    return [key.strip() for key in given]


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _listen(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a taken one is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(f"cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error
    # Connections inherit this. asyncio sets it only on its own sockets, and without it a token can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
