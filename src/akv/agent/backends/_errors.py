"""How a request to a server fails."""

import json
import re

# vLLM and SGLang give an overflow no code of its own, only these sentences.
_OVERFLOW = re.compile(
    r"maximum context length|model's context length|maximum model length"
    r"|input length .{0,40}exceeds the maximum allowed length",
    re.IGNORECASE,
)
_QUOTED_CHARACTERS = 1000


class BackendError(RuntimeError):
    """The server could not be reached, refused the request, or broke off its answer."""

    def __init__(self, message: str, *, response_body: str | None = None, http_status: int | None = None) -> None:
        super().__init__(message)
        self.response_body = response_body
        self.http_status = http_status


class ContextLengthError(BackendError):
    """The request needs more positions than the model has."""


def error_from_body(body: str, http_status: int) -> BackendError:
    """The error that a refusal, or an error event in a stream, stands for."""
    try:
        detail = json.loads(body)
    except ValueError:
        detail = body
    if isinstance(detail, dict):
        detail = detail.get("error") or detail
    fields = detail if isinstance(detail, dict) else {"message": detail}
    message = str(fields.get("message") or body)
    overflow = fields.get("code") == "context_length_exceeded" or _OVERFLOW.search(message)
    origin = "the stream reported an error" if http_status == 200 else f"HTTP {http_status}"
    kind = ContextLengthError if overflow else BackendError
    return kind(f"{origin}: {message[:_QUOTED_CHARACTERS]}", response_body=body, http_status=http_status)
