"""Replies and errors as they are on the wire."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from akv.system.api.errors import ApiError
from akv.system.api.reply import Logprob, Piece

_Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completion:
    """The whole reply, or its chunks, under one id."""

    def __init__(self, model: str):
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, pieces: Sequence[Piece]) -> _Json:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
        choice = _choice(pieces) | {"message": message}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(pieces[-1])}

    def chunks(self, piece: Piece, *, usage_apart: bool) -> list[_Json]:
        """One for each token, even if it adds no text yet. Usage is always sent: most clients read it unasked."""
        head = self._head | {"object": "chat.completion.chunk"}
        delta = ({"role": "assistant"} if piece.output_tokens == 1 else {}) | {"content": piece.text}
        chunk = head | {"choices": [_choice([piece]) | {"delta": delta}]}
        if not piece.finish_reason:
            return [chunk]
        usage = {"usage": _usage(piece)}
        return [chunk, head | {"choices": []} | usage] if usage_apart else [chunk | usage]


def error_body(error: ApiError) -> _Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}}


def _choice(pieces: Sequence[Piece]) -> _Json:
    logprobs = [
        _logprob(piece.logprob) | {"top_logprobs": [_logprob(other) for other in piece.top_logprobs]}
        for piece in pieces
        if piece.logprob
    ]
    return {
        "index": 0,
        "logprobs": {"content": logprobs} if logprobs else None,
        "finish_reason": pieces[-1].finish_reason,
    }


def _logprob(logprob: Logprob) -> _Json:
    return {
        "token": logprob.token_bytes.decode(errors="replace"),
        "logprob": max(_IMPOSSIBLE, logprob.value),
        "bytes": list(logprob.token_bytes),
    }


def _usage(last: Piece) -> _Json:
    usage = last.usage
    return {
        "prompt_tokens": usage.history_tokens,
        "completion_tokens": last.output_tokens,
        "total_tokens": usage.history_tokens + last.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "repos_tokens": usage.repos_tokens,
            "drop_skipped_tokens": usage.drop_skipped_tokens,
            "computed_tokens": usage.computed_tokens,
            "history_tokens": usage.history_tokens,
            "active_tokens": usage.active_tokens,
        },
    }
