"""Sends replies over HTTP, and sees to it that a client who leaves takes its work along."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from akv.system.api.reply import Reply


def to_json(value: object) -> str:
    # ASCII only: an error may quote a lone surrogate, and some clients split a stream at U+2028.
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, media_type="application/json")


async def unless_disconnected(request: Request, reply: Reply, respond: Coroutine[Any, Any, Response]) -> Response:
    """Awaits `respond`, and cancels `reply` unless a response comes of it. The request's body must have been read."""
    responding = asyncio.create_task(respond)
    leaving = asyncio.create_task(_disconnected(request))
    try:
        await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not responding.done():
            raise ClientDisconnect
        return responding.result()
    except BaseException:
        reply.cancel()
        raise
    finally:
        responding.cancel()
        leaving.cancel()


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class EventStream(StreamingResponse):
    """Calls `on_close` however it ends. A generator's own `finally` would not run if it never started."""

    def __init__(self, events: AsyncIterator[str], on_close: Callable[[], None]):
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._on_close = on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_close()
