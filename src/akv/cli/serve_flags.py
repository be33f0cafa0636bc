"""The flags of `akv serve`."""

import argparse
import datetime
import re
from collections.abc import Callable
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    _add_serving(parser.add_argument_group("serving").add_argument)
    _add_prompts(parser.add_argument_group("prompts and replies").add_argument)
    _add_engine(parser.add_argument_group("the engine").add_argument)
    _add_cache(parser.add_argument_group("the cache").add_argument)


def _add_serving(add: Callable[..., object]) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_integer(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="ask for this key; repeat it for several, each with a cache of its own (default: $AKV_API_KEY, "
        "with commas between keys)",
    )
    add("--served-model-name", metavar="NAME", help="what replies call the model (default: MODEL)")
    add("--max-queue", type=_integer(1), default=256, metavar="N", help="how many requests may wait (default: 256)")
    add(
        "--drain-seconds",
        type=_integer(0),
        default=25,
        metavar="N",
        help="how long replies may go on after SIGTERM (default: 25)",
    )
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
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto is cuda where it works (default: auto)")
    add(
        "--dtype",
        choices=("bfloat16", "float32"),
        default="bfloat16",
        help="how weights and cache are stored (default: %(default)s)",
    )
    add("--quantize", choices=("int8",), help="store the weights in 8 bits, on the CPU")
    add(
        "--kernels",
        choices=("auto", "native", "torch"),
        default="auto",
        help="auto is the fastest that run here (default: %(default)s)",
    )
    add("--threads", type=_integer(1), metavar="N", help="how many threads compute")


def _add_cache(add: Callable[..., object]) -> None:
    add("--kv-cache-tokens", type=_integer(1), metavar="N", help="how many tokens the cache holds")
    add("--spill-dir", type=_folder, metavar="FOLDER", help="where idle conversations go instead of being evicted")
    add("--spill-size", type=_size, metavar="SIZE", help="how much that folder may hold (default: 10GB)")
    add(
        "--disable-drop-aware-eviction",
        action="store_true",
        help="keep a conversation's dropped entries as long as its active ones, for comparison",
    )


def _integer(least: int, most: int | None = None) -> Callable[[str], int]:
    def integer(text: str) -> int:
        value = int(text)
        if value < least or (most is not None and value > most):
            raise argparse.ArgumentTypeError(f"must be at least {least}" + (f" and at most {most}" if most else ""))
        return value

    return integer


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be a date such as 2026-01-31") from None


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder")
    return Path(text).expanduser()


def _size(text: str) -> int:
    """In bytes."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())
    if not size or float(size[1]) == 0:
        raise argparse.ArgumentTypeError("must be a size with its unit, such as 500MB or 20GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))
