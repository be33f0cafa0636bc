"""Sends one streamed chat completion request."""

import time
from collections.abc import Mapping
from typing import Any

from akv.agent._json import wire_json
from akv.agent._replies import GenerationResult
from akv.agent.backends._errors import BackendError
from akv.agent.backends._http import api_root, exchange
from akv.agent.backends._stream import read_reply
from akv.agent.backends._trace import BackendTraceContext, Trace

__all__ = ["send_chat_request"]


def send_chat_request(
    base_url: str,
    payload: Mapping[str, Any],
    *,
    headers: Mapping[str, str] | None = None,
    timeout: float = 600,
    trace_context: BackendTraceContext | None = None,
) -> GenerationResult:
    """Sends `payload` as it is, once, and joins the streamed answer.

    `timeout` is the longest silence to wait through, in seconds. Raises `BackendError`, or its subclass
    `ContextLengthError` when the request does not fit the model.
    """
    url = api_root(base_url) + "/chat/completions"
    if payload.get("stream") is not True:
        raise ValueError('the payload must have "stream": True')
    body = wire_json(dict(payload))
    headers = {"Content-Type": "application/json", "Accept": "text/event-stream", **(headers or {})}
    trace = Trace(trace_context, url, headers, body) if trace_context else None
    started_s = time.perf_counter()
    try:
        with exchange(url, body, headers, timeout) as response:
            result = read_reply(trace.watch(response) if trace else response, started_s)
    except BackendError as error:
        if trace:
            trace.save_error(error)
        raise
    if trace:
        trace.save_result(result)
    return result
