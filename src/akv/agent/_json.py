"""JSON values: copying them, and the two spellings that are part of the contract, for the wire and for digests."""

import json
from copy import deepcopy
from typing import Any

JsonDict = dict[str, Any]

_CANONICAL = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


def wire_json(value: object) -> bytes:
    return _utf8(json.dumps(value, ensure_ascii=False))


def canonical_json(value: object) -> bytes:
    return _utf8(_CANONICAL.encode(value))


def copy_json(value: Any) -> Any:
    """`deepcopy`, without its bookkeeping for each string, which on a long history costs as much as serialising it."""
    if type(value) is dict:
        return {key: item if type(item) in _IMMUTABLE else copy_json(item) for key, item in value.items()}
    if type(value) is list:
        return [item if type(item) in _IMMUTABLE else copy_json(item) for item in value]
    return deepcopy(value)


def _utf8(text: str) -> bytes:
    # A tool's output may hold a lone surrogate, which UTF-8 cannot carry; its backslash form is a JSON escape.
    return text.encode("utf-8", "backslashreplace")
