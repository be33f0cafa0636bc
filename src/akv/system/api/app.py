"""The routes, and each dialect's shape for every error."""

import asyncio
from pathlib import PurePath
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from akv.system.api import chat_completions, messages, responses
from akv.system.api.body import parse_body
from akv.system.api.chat import Chat
from akv.system.api.errors import ApiError
from akv.system.api.plan import ChatRequest
from akv.system.api.request_fields import RequestFields
from akv.system.api.transport import json_response, respond

_Body = TypeVar("_Body", bound=RequestFields)


def create_app(chat: Chat) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {
        "id": chat.model,
        "object": "model",
        "created": chat.created_s,
        "owned_by": "akv",
        "root": chat.root,
        "max_model_len": chat.window,
    }

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        body, chat_request = await _read(request, chat_completions.Body)
        reply = await chat.start(chat_request)
        return await respond(request, reply, chat_completions.Writer(chat.model, body, reply), streamed=body.stream)

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        body, chat_request = await _read(request, responses.Body)
        reply = await chat.start(chat_request)
        return await respond(request, reply, responses.Writer(chat.model, body, reply), streamed=body.stream)

    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        body, chat_request = await _read(request, messages.Body)
        reply = await chat.start(chat_request)
        return await respond(request, reply, messages.Writer(chat.model, reply), streamed=body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, chat_request = await _read(request, messages.Body)
        return json_response(messages.count_body(await asyncio.to_thread(chat.plan, chat_request)))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (chat.model, PurePath(chat.model).name, PurePath(chat.root).name):
            raise ApiError(f"This server's model is {chat.model}.", "model", code="model_not_found", status=404)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        chat.check_available()
        return json_response({"status": "ok"})

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


async def _read(request: Request, dialect: type[_Body]) -> tuple[_Body, ChatRequest]:
    content, rendering = await request.body(), request.headers.get("AKV-Render", "").lower()
    if rendering not in ("", "plain", "stable"):
        raise ApiError("The header AKV-Render must be stable or plain.", "AKV-Render")

    def translate() -> tuple[_Body, ChatRequest]:
        body = parse_body(dialect, content)
        return body, body.to_chat(stable=rendering == "stable")

    return await asyncio.to_thread(translate)


async def _report(request: Request, cause: Exception) -> Response:
    headers = None
    match cause:
        case ApiError():
            error = cause
        case HTTPException():
            message, code = f"{cause.detail}: {request.method} {request.url.path}", cause.detail.lower()
            if request.url.path.startswith("/v1/v1/"):
                message += ". Anthropic's clients add /v1 themselves, so leave it out of their base URL."
            error, headers = ApiError(message, code=code.replace(" ", "_"), status=cause.status_code), cause.headers
        case ClientDisconnect():
            error = ApiError("The client has left.", code="client_disconnected", status=499)
        case _:  # Starlette raises it again afterwards, which logs it
            error = ApiError("The server failed; its log says why.", code="internal_error", status=500)
    body = messages.error_body(error) if request.url.path.startswith("/v1/messages") else {"error": error.details()}
    return json_response(body, error.status, headers)
