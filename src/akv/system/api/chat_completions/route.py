"""`POST /v1/chat/completions`."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request, Response

from akv.system.api.body import parse_body
from akv.system.api.chat import Chat, ChatRequest
from akv.system.api.chat_completions.request import CompletionRequest
from akv.system.api.chat_completions.response import Completion, error_body
from akv.system.api.errors import ApiError
from akv.system.api.reply import Reply
from akv.system.api.transport import EventStream, json_response, to_json, unless_disconnected


async def answer(chat: Chat, request: Request) -> Response:
    body, chat_request = await asyncio.to_thread(_read, await request.body())
    reply = await chat.start(chat_request)
    completion = Completion(chat.model)
    if body.stream:
        respond = _streamed(reply, completion, usage_apart=body.stream_options.include_usage)
    else:
        respond = _whole(reply, completion)
    return await unless_disconnected(request, reply, respond)


def _read(content: bytes) -> tuple[CompletionRequest, ChatRequest]:
    body = parse_body(CompletionRequest, content)
    return body, body.to_chat()


async def _whole(reply: Reply, completion: Completion) -> Response:
    return json_response(completion.whole([piece async for piece in reply]))


async def _streamed(reply: Reply, completion: Completion, *, usage_apart: bool) -> Response:
    # Until the first token nothing is sent, so a failure in prefill still gets a status of its own.
    first = await anext(reply)

    async def events() -> AsyncIterator[str]:
        try:
            yield _events(*completion.chunks(first, usage_apart=usage_apart))
            async for piece in reply:
                yield _events(*completion.chunks(piece, usage_apart=usage_apart))
        except ApiError as error:
            yield _events(error_body(error))
        yield "data: [DONE]\n\n"

    return EventStream(events(), on_close=reply.cancel)


def _events(*bodies: object) -> str:
    return "".join(f"data: {to_json(body)}\n\n" for body in bodies)
