"""Digests that tie a saved history to its conversation. Their bytes are fixed: saved histories must stay valid."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from akv.agent._json import canonical_json

_SETTINGS = ("model", "tools", "chat_template_kwargs", "reasoning_effort")


def context_digest(payload: Mapping[str, Any], api_style: str | None) -> str:
    settings = {name: payload.get(name) for name in _SETTINGS} | {"api_style": api_style}
    return hashlib.sha256(canonical_json(settings)).hexdigest()


def history_digest(encoded_messages: Sequence[bytes], turn_ends: Sequence[int]) -> str:
    """The digest of `{"boundaries": [...], "messages": [...]}`, given each message's canonical JSON.

    Taking the messages already encoded lets the old prefix and the whole history share one serialisation.
    """
    boundaries = [end for end in turn_ends if end < len(encoded_messages)]
    digest = hashlib.sha256(b'{"boundaries":%b,"messages":[' % canonical_json(boundaries))
    for message_id, encoded in enumerate(encoded_messages):  # joining them would copy the whole history
        digest.update(b"," if message_id else b"")
        digest.update(encoded)
    digest.update(b"]}")
    return digest.hexdigest()
