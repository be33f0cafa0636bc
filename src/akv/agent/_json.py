"""The two spellings of JSON that are part of the contract: one for the wire, one for digests."""

import json
from typing import Any

JsonDict = dict[str, Any]

_CANONICAL = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def wire_json(value: object) -> bytes:
    return _utf8(json.dumps(value, ensure_ascii=False))


def canonical_json(value: object) -> bytes:
    return _utf8(_CANONICAL.encode(value))


def _utf8(text: str) -> bytes:
    # A tool's output may hold a lone surrogate, which UTF-8 cannot carry; its backslash form is a JSON escape.
    return text.encode("utf-8", "backslashreplace")
