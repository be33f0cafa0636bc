"""The policies and their options. Strings and files are stored by users: never change a name, meaning or default."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

_READING = ("keep_tools", "results", "request_marker")
OPTIONS = {
    "full": (),
    "rolling": ("keep", "drop", "reposition", *_READING),
    "budget": ("tokens", *_READING),
    "auto": ("window", "reserve", "keep", *_READING),
}


class PolicyError(ValueError):
    """A policy that cannot be read, or that lacks something it needs. The message is one line."""


@dataclass(frozen=True, slots=True)
class Settings:
    name: str
    keep: int = 12
    drop: str = "results"
    reposition: str = "always"  # or "never", "4turns", "96000tokens"
    tokens: int = 0
    window: int | None = None
    reserve: int | None = None
    keep_tools: frozenset[str] = frozenset()
    results: str = "tool"
    request_marker: str = ""

    @property
    def reposition_turns(self) -> int | None:
        return 1 if self.reposition == "always" else self._reposition_count("turns")

    @property
    def reposition_tokens(self) -> int | None:
        return self._reposition_count("tokens")

    @property
    def counts_tokens(self) -> bool:
        return self.name in ("budget", "auto") or self.reposition_tokens is not None

    def _reposition_count(self, unit: str) -> int | None:
        return int(self.reposition.removesuffix(unit)) if self.reposition.endswith(unit) else None


def check_name(name: object) -> str:
    if not isinstance(name, str) or name not in OPTIONS:
        raise PolicyError(f"unknown policy {shown(name)}{hint(name, OPTIONS)} The policies are {', '.join(OPTIONS)}")
    return name


def read_settings(name: str, options: Mapping[str, object], also_known: Collection[str] = ()) -> Settings:
    """`options` holds text from a short string, or TOML's own values. `also_known` is what the caller took out."""
    known = (*OPTIONS[name], *also_known)
    values: dict[str, Any] = {}
    for option, value in options.items():
        if not OPTIONS[name]:
            raise PolicyError(f"{name} takes no options")
        if option not in known:
            nearest = hint(option, known)
            raise PolicyError(f"{name} has no option {shown(option)}{nearest} Its options are {', '.join(known)}")
        values[option] = _READERS[option](option, value)
    settings = Settings(name, **values)
    if name == "budget" and not settings.tokens:
        raise PolicyError("budget needs the number of tokens to stay under: write budget:tokens=N")
    if settings.request_marker and settings.results != "user":
        raise PolicyError("request_marker tells requests from results among user messages, so it needs results=user")
    if settings.window is not None:
        reserve_in(settings, settings.window)
    return settings


def reserve_in(settings: Settings, window: int) -> int:
    if settings.reserve is not None and settings.reserve >= window:
        raise PolicyError(f"reserve={settings.reserve} leaves no room for a prompt in a window of {window} tokens")
    return window // 8 if settings.reserve is None else settings.reserve


def hint(word: object, known: Collection[str]) -> str:
    """The end of a sentence that refuses `word`."""
    nearest = difflib.get_close_matches(word[:40].lower(), known, n=1) if isinstance(word, str) else None
    return f": did you mean {nearest[0]}?" if nearest else "."


def shown(value: object) -> str:
    try:
        text = repr(value)
    except ValueError:  # TOML can spell integers that Python refuses to print
        return "a huge number"
    return text if len(text) <= 60 else f"{text[:57]}..."


def read_count(option: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}|[0-9]{1,3}(_[0-9]{3}){1,2}", value):
        value = int(value)
    if type(value) is not int or not 0 < value < 10**9:
        raise PolicyError(f"{option} must be a whole number from 1 to 999999999, not {shown(value)}")
    return value


def _one_of(*words: str) -> Callable[[str, object], str]:
    def read(option: str, value: object) -> str:
        if not isinstance(value, str) or value not in words:
            raise PolicyError(f"{option} must be {' or '.join(words)}, not {shown(value)}{hint(value, words)}")
        return value

    return read


def _reposition(option: str, value: object) -> str:
    words = "always", "never"
    if isinstance(value, str) and value in words:
        return value
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9_]+) ?(turn|token)s?", value)):
        text = f"{read_count(option, match[1])}{match[2]}s"
        return "always" if text == "1turns" else text
    forms = "always, never, or a number with its unit, as in 4turns or 96000tokens"
    raise PolicyError(f"{option} must be {forms}, not {shown(value)}{hint(value, words)}")


def read_tool_names(option: str, value: object) -> frozenset[str]:
    names = [name.strip() for name in value.split("+")] if isinstance(value, str) else value
    if not isinstance(names, list) or not all(isinstance(n, str) and re.fullmatch(r"[\w.:/-]+", n) for n in names):
        forms = 'read+grep in a string, or ["read", "grep"] in a file'
        raise PolicyError(f"{option} must be tool names ({forms}), not {shown(value)}")
    return frozenset(names)


def _text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise PolicyError(f"{option} must be some text, not {shown(value)}")
    return value


_READERS: dict[str, Callable[[str, object], object]] = {
    "keep": read_count,
    "drop": _one_of("results", "turns"),
    "reposition": _reposition,
    "tokens": read_count,
    "window": read_count,
    "reserve": read_count,
    "keep_tools": read_tool_names,
    "results": _one_of("tool", "user"),
    "request_marker": _text,
}
