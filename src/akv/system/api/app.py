"""The routes, and one shape for every error."""

from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from akv.system.api import chat_completions
from akv.system.api.chat import Chat
from akv.system.api.errors import ApiError
from akv.system.api.transport import json_response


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
        return await chat_completions.answer(chat, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (chat.model, PurePath(chat.root).name):
            raise ApiError(f"This server's model is {chat.model}.", "model", code="model_not_found", status=404)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        chat.check_available()
        return json_response({"status": "ok"})

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


async def _report(request: Request, cause: Exception) -> Response:
    headers = None
    match cause:
        case ApiError():
            error = cause
        case HTTPException():
            message, code = f"{cause.detail}: {request.method} {request.url.path}", cause.detail.lower()
            error, headers = ApiError(message, code=code.replace(" ", "_"), status=cause.status_code), cause.headers
        case ClientDisconnect():
            error = ApiError("The client has left.", code="client_disconnected", status=499)
        case _:  # Starlette raises it again afterwards, which logs it
            error = ApiError("The server failed; its log says why.", code="internal_error", status=500)
    return json_response(chat_completions.error_body(error), error.status, headers)
