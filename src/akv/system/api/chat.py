"""The core that every dialect calls: a chat request in, the pieces of a reply out. It knows no wire format."""

import asyncio
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from akv.prompt import PromptError, Renderer
from akv.system.api.errors import ApiError
from akv.system.api.overflow import overflow_error
from akv.system.api.reply import Reply
from akv.system.api.schedule import Schedule
from akv.system.engine import Request, Sampling, TooLongError, Worker


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: Sequence[Mapping[str, Any]]  # as `Renderer.render` takes them
    tools: Sequence[Mapping[str, Any]]
    template_variables: Mapping[str, Any]
    schedule: Schedule
    sampling: Sampling
    stop: Sequence[str]
    salt: str


class Chat:
    def __init__(self, model: str, window: int, renderer: Renderer, worker: Worker):
        self.model = model
        self.root = str(Path(model).resolve()) if Path(model).is_dir() else model
        self.window = window
        self.created_s = int(time.time())
        self._renderer = renderer
        self._worker = worker
        self._replies: weakref.WeakSet[Reply] = weakref.WeakSet()
        self._closed = False

    def check_available(self) -> None:
        if self._closed:
            raise _shutting_down()
        if not self._worker.alive:
            raise ApiError("The engine has stopped; the server's log says why.", code="unavailable", status=503)

    async def start(self, request: ChatRequest) -> Reply:
        """Raises `ApiError` for anything that is wrong with the request. The caller must cancel the reply."""
        self.check_available()
        reply = await asyncio.to_thread(self._submit, request, asyncio.get_running_loop())
        self._replies.add(reply)
        if self._closed:
            reply.abort(_shutting_down())
        return reply

    def close(self) -> None:
        """Ends the replies under way with an error that clients retry, and refuses new ones."""
        self._closed = True
        for reply in self._replies:
            reply.abort(_shutting_down())

    def _submit(self, request: ChatRequest, loop: asyncio.AbstractEventLoop) -> Reply:
        try:
            prompt = self._renderer.render(
                request.messages, request.tools, chat_template_kwargs=request.template_variables
            )
            operations = request.schedule.on_tokens(prompt.message_ends) if request.schedule else []
            if not prompt.tokens:
                raise PromptError("The model's chat template writes nothing for these messages.", "messages")
            tokens = Request(prompt.tokens, operations, request.sampling, request.salt)
            return Reply(self._worker, tokens, self._renderer.vocabulary, request.stop, loop)
        except PromptError as error:
            raise ApiError(str(error), error.field) from error
        except TooLongError as error:
            raise overflow_error(error, request.schedule) from error


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", code="unavailable", status=503)
