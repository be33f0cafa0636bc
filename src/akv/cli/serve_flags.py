"""The flags of `akv serve`."""

import argparse
import datetime
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from akv.cli.flags import integer_from
from akv.errors import UserError

_SPELLINGS = {"llamacpp": "--engine llamacpp", "vllm": "--engine vllm", "upstream": "--upstream"}
# The engines that take each flag.
_OWNERS = {
    **dict.fromkeys(("device", "quantize", "kernels", "threads"), ("embedded",)),
    **dict.fromkeys(("kv_cache_tokens", "disable_drop_aware_eviction", "no_drafts"), ("embedded",)),
    **dict.fromkeys(("spill_dir", "spill_size"), ("embedded", "llamacpp")),
    **dict.fromkeys(("vllm_python", "store_size"), ("vllm",)),
    "dtype": ("embedded", "vllm"),
    "engine_flags": ("vllm", "llamacpp"),
    "llama_server": ("llamacpp",),
    "upstream_key": ("upstream",),
}
# What to do instead.
_ADVICE = {
    "vllm": {
        "device": "vLLM runs on the device that it was built for",
        "quantize": "vLLM has --quantization, after a --",
        "kv_cache_tokens": "the cache is sized by --store-size, and by vLLM's own flags after a --",
        **dict.fromkeys(("spill_dir", "spill_size"), "idle conversations stay in host memory, up to --store-size"),
    },
    "llamacpp": {
        "device": "llama-server has --device and -ngl, after a --",
        "threads": "llama-server has --threads, after a --",
        "kv_cache_tokens": "llama-server has -c, after a --",
        **dict.fromkeys(("dtype", "quantize"), "the weights stay as the file has them"),
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder, a GGUF file or OWNER/NAME:QUANT")
    add_engine_flags(parser, "llama-server's own or vLLM's, with --engine")
    parser.usage = "%(prog)s MODEL [options] [--engine {llamacpp,vllm} [-- FLAG ...] | --upstream URL]"
    _add_serving(parser.add_argument_group("serving").add_argument)
    _add_prompts(parser.add_argument_group("prompts and replies").add_argument)
    _add_engine(parser.add_argument_group("the engine").add_argument)
    _add_cache(parser.add_argument_group("the cache").add_argument)
    _add_vllm(parser.add_argument_group("on vLLM").add_argument)


def add_engine_flags(parser: argparse.ArgumentParser, meaning: str) -> None:
    # With "*", argparse would take the empty list that follows MODEL, and refuse what follows the "--".
    parser.add_argument("engine_flags", nargs="+", metavar="-- FLAG", help=meaning).required = False


def engine_of(arguments: argparse.Namespace) -> str:
    """One of embedded, llamacpp, vllm and upstream. Raises `UserError` for a flag that means nothing there."""
    if getattr(arguments, "upstream", None) and arguments.engine not in (None, "vllm"):
        raise UserError(f"--upstream cannot go with --engine {arguments.engine}")
    engine = _asked_for(arguments)
    for name, engines in _OWNERS.items():
        if getattr(arguments, name, None) and engine not in engines:
            flag = f"what follows MODEL ({arguments.engine_flags[0]})" if name == "engine_flags" else _spelt(name)
            if engine == "embedded":
                raise UserError(f"{flag} needs {' or '.join(map(_SPELLINGS.__getitem__, engines))}")
            advice = _ADVICE.get(engine, {}).get(name)
            raise UserError(f"{flag} has no meaning with {_SPELLINGS[engine]}" + (f": {advice}" if advice else ""))
    return engine


def takes(arguments: argparse.Namespace, name: str) -> bool:
    """Whether the engine that was asked for has this flag."""
    return _asked_for(arguments) in _OWNERS[name]


def _asked_for(arguments: argparse.Namespace) -> str:
    return "upstream" if getattr(arguments, "upstream", None) else arguments.engine or "embedded"


def _spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_serving(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=integer_from(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="ask for this key; repeat it for several, each with a cache of its own (default: $AKV_API_KEY, "
        "with commas between keys)",
    )
    add(
        "--allow-origin",
        action="append",
        type=_origin,
        default=[],
        metavar="ORIGIN",
        help="let the web page at this origin, such as http://localhost:3000, call the server; may be repeated",
    )
    add(
        "--allow-host",
        action="append",
        type=_host,
        default=[],
        metavar="NAME",
        help="with no key, also answer to this name, as behind a proxy; may be repeated",
    )
    add("--served-model-name", metavar="NAME", help="what replies call the model (default: MODEL)")
    add("--max-queue", type=integer_from(1), default=256, metavar="N", help="how many requests may wait (default: 256)")
    add(
        "--drain-seconds",
        type=integer_from(0),
        default=25,
        metavar="N",
        help="how long replies may go on after SIGTERM (default: 25)",
    )
    add("--record", type=_folder, metavar="FOLDER", help="write each conversation there, for estimate, replay and tune")
    add("--quiet", action="store_true", help="log no line for each request")


def _add_prompts(add: Callable[..., object]) -> None:
    add(
        "--policy",
        default="full",
        help="what to drop from requests that bring no operations: auto, rolling:keep=12, a TOML file... "
        "(default: full, which drops nothing)",
    )
    add("--tool-call-parser", metavar="FAMILY", help="how the model writes calls (default: as its template does)")
    add("--reasoning-parser", metavar="FAMILY", help="how the model writes reasoning (default: as its template does)")
    add(
        "--date",
        type=_date,
        metavar="YYYY-MM-DD",
        help="the date that a template prints in a stable rendering (default: the day the server starts)",
    )


def _add_engine(add: Callable[..., object]) -> None:
    add(
        "--engine",
        choices=("embedded", "llamacpp", "vllm"),
        help="llamacpp and vllm start that server and serve through it (default: embedded)",
    )
    add("--llama-server", metavar="PATH", help="llama.cpp's server (default: llama-server on the PATH)")
    add("--device", choices=("auto", "cpu", "cuda"), help="auto is cuda where it works (default: auto)")
    add(
        "--dtype",
        choices=("bfloat16", "float32"),
        help="how weights and cache are stored (default: bfloat16, and on vLLM the model's own)",
    )
    add("--quantize", choices=("int8",), help="store the weights in 8 bits, on the CPU")
    add("--kernels", choices=("auto", "native", "torch"), help="auto is the fastest that run here (default: auto)")
    add("--threads", type=integer_from(1), metavar="N", help="how many threads compute")
    add("--no-drafts", action="store_true", help="decode one token a step, with no guesses from the conversation")


def _add_cache(add: Callable[..., object]) -> None:
    add("--kv-cache-tokens", type=integer_from(1), metavar="N", help="how many tokens the cache holds")
    add("--spill-dir", type=_folder, metavar="FOLDER", help="where idle conversations go instead of being evicted")
    add("--spill-size", type=_size, metavar="SIZE", help="how much that folder may hold (default: 10GB)")
    add(
        "--disable-drop-aware-eviction",
        action="store_true",
        help="keep a conversation's dropped entries as long as its active ones, for comparison",
    )


def _add_vllm(add: Callable[..., object]) -> None:
    add("--vllm-python", metavar="PATH", help="the Python that has vLLM and AKV installed (default: this one)")
    add(
        "--store-size",
        type=_size,
        metavar="SIZE",
        help="host memory for the stored cache (default: 64 windows, within half of what is free)",
    )
    add("--upstream", type=_url, metavar="URL", help="serve through a running vLLM, or a router in front of many")
    add("--upstream-key", metavar="KEY", help="the upstream's API key (default: $AKV_UPSTREAM_KEY)")


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be a date such as 2026-01-31") from None


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder")
    return Path(text).expanduser()


def _url(text: str) -> str:
    """Without `/v1`."""
    try:
        parts = urlsplit(text := text.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or parts.username:
        raise argparse.ArgumentTypeError("must be an address such as http://router:30000, with no user or query")
    return text.rstrip("/").removesuffix("/v1")


def _origin(text: str) -> str:
    """As a browser spells it."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?/?", text.strip().lower(), re.ASCII)
    if not found:
        raise argparse.ArgumentTypeError("must be one origin, such as http://localhost:3000, with no path or *")
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}"


def _host(text: str) -> str:
    found = re.fullmatch(r"(?:https?://)?(?:([\w.-]+)|\[([0-9a-f:]+)\])(?::\d+)?/?", text.strip().lower(), re.ASCII)
    if not found:
        raise argparse.ArgumentTypeError("must be one host's name, such as llm.example.com")
    return found[1] or found[2]


def _size(text: str) -> int:
    """In bytes."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())
    if not size or float(size[1]) == 0:
        raise argparse.ArgumentTypeError("must be a size with its unit, such as 500MB or 20GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))
