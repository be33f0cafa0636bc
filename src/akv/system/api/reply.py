"""One reply in the making: the engine's tokens, carried to the event loop and turned to text."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from akv.prompt import ReplyText, Vocabulary
from akv.system.api.errors import ApiError
from akv.system.engine import Request, Update, Usage, Worker

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Logprob:
    token_bytes: bytes
    value: float


@dataclass(frozen=True, slots=True)
class Piece:
    """What one generated token adds to a reply."""

    text: str  # empty while part of a character or of a stop string is held back
    usage: Usage
    output_tokens: int  # so far
    finish_reason: Literal["stop", "length"] | None
    logprob: Logprob | None
    top_logprobs: tuple[Logprob, ...]


class Reply:
    """An iterator of pieces, to be read on `loop`. Making it submits the request, which blocks: do that elsewhere."""

    def __init__(
        self,
        worker: Worker,
        request: Request,
        vocabulary: Vocabulary,
        stop: Sequence[str],
        loop: asyncio.AbstractEventLoop,
    ):
        self._vocabulary = vocabulary
        self._text = ReplyText(vocabulary, stop)
        self._loop = loop
        self._updates: asyncio.Queue[Update | BaseException] = asyncio.Queue()
        self._output_tokens = 0
        self._finished = False
        self.cancel = worker.submit(request, self._deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if self._finished:
            raise StopAsyncIteration
        update = await self._updates.get()
        if isinstance(update, ApiError):
            raise update
        if isinstance(update, BaseException):
            _logger.error("A request failed in the engine: %r", update)
            raise ApiError("The engine failed; the server's log says why.", code="engine_error", status=500)
        return self._piece(update)

    def abort(self, error: ApiError) -> None:
        """Stops the work, and raises `error` to the reader."""
        self.cancel()
        self._deliver(error)

    def _deliver(self, update: Update | BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    def _piece(self, update: Update) -> Piece:
        self._output_tokens += 1
        text = "" if update.finish_reason == "stop" else self._text.add(update.token)
        if update.finish_reason:
            text += self._text.finish()
        finish_reason = "stop" if self._text.stopped else update.finish_reason
        if finish_reason:
            self._finished = True
            self.cancel()
        spell = self._vocabulary.token_bytes
        logprob = None if update.logprob is None else Logprob(spell(update.token), update.logprob)
        top_logprobs = tuple(Logprob(spell(token), value) for token, value in update.top_logprobs)
        return Piece(text, update.usage, self._output_tokens, finish_reason, logprob, top_logprobs)
