"""From a call's arguments, as a family writes them, to JSON text."""

import json
import re
from functools import cache
from typing import Any

from akv.prompt.replies.formats import INDEX, KEY, NAME, Fenced, Json, Tagged
from akv.prompt.replies.schemas import argument_types, type_name

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLACEHOLDERS = {NAME: r'([^\s<>"{}\[\]]+)', KEY: r"([^<>\n]*?)", INDEX: "[0-9]+"}
_NOT_JSON = object()


def read_arguments(text: str, syntax: Json | Tagged | Fenced, schema: Any) -> str:
    """Arguments that are malformed come back as they stand."""
    text = text.strip()
    if isinstance(syntax, Json):
        inner = load_json(text) if text.startswith('"') else None  # small models copy the API, where they are a string
        return (inner if isinstance(inner, str) and isinstance(load_json(inner), dict) else text) or "{}"
    value = _read_tagged(text, syntax, schema) if isinstance(syntax, Tagged) else _read_fenced(text or "{}", syntax)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else text


def load_json(text: str) -> object:
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads NaN, 1e999 and half characters
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value


@cache
def pattern_of(spelling: str) -> re.Pattern[str]:
    """Matches a spelling with any white space, or none, where it has some. A name or key is the first group."""
    parts = re.split(r"(\s+|\{[a-z]+\})", spelling)
    return re.compile("".join(r"\s*+" if p.isspace() else _PLACEHOLDERS.get(p) or re.escape(p) for p in parts))


def _read_tagged(text: str, syntax: Tagged, schema: Any) -> dict[str, object] | None:
    head, close = syntax.head.rstrip(), syntax.tail.strip()
    left_padding, right_padding = syntax.head.removeprefix(head), syntax.tail.partition(close)[0]
    value_end = re.compile(rf"{re.escape(close)}(?=\s*+(?:{re.escape(head.partition(KEY)[0])}|\Z))")
    arguments, offset = {}, 0
    while offset < len(text):
        found = pattern_of(f" {head}").match(text, offset)
        if not found or not (end := value_end.search(text, found.end())):
            return None
        value = text[found.end() : end.start()].removeprefix(left_padding).removesuffix(right_padding)
        arguments[found[1]] = _typed(value, argument_types(schema, found[1]), syntax)
        offset = end.end()
    return arguments


def _typed(text: str, types: set[str], syntax: Tagged) -> object:
    pythonic = "string" not in types or text in syntax.constants
    value = load_json(_CONSTANTS.get(text.strip(), text) if pythonic else text)
    if value is _NOT_JSON or isinstance(value, str):
        return text
    kind = type_name(value)
    return value if "string" not in types or kind in types or (kind == "integer" and "number" in types) else text


def _read_fenced(text: str, syntax: Fenced) -> object:
    pieces = text.split(syntax.fence)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = [re.sub(r"(?<=[{,])([^:,{}\[\]]++):|\b(?:True|False|None)\b", _as_json, p) for p in pieces[::2]]
    return load_json("".join(pieces))


def _as_json(found: re.Match[str]) -> str:
    return json.dumps(found[1].strip().strip('"')) + ":" if found[1] else _CONSTANTS[found[0]]
