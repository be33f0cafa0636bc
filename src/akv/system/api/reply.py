"""One reply in the making: the engine's tokens, parsed as they come."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from akv.agent import JsonDict
from akv.planning import Plan
from akv.prompt import Message, PromptError, Vocabulary
from akv.prompt.replies import Delta, ReasoningDelta, ReplyParser, TextDelta, WholeCall
from akv.system.api.dialects.transcript import ChatRequest
from akv.system.api.errors import ApiError
from akv.system.api.updates import Updates
from akv.system.contract import Engine, Miss, Request, TooCostlyError, UnavailableError, UnsupportedError, Update, Usage

_logger = logging.getLogger(__name__)

Finish = Literal["end", "calls", "stop_string", "length"]


@dataclass(frozen=True, slots=True)
class Logprob:
    token_bytes: bytes
    value: float


@dataclass(frozen=True, slots=True)
class ReplyPiece:
    """What one generated token adds to a reply."""

    deltas: Sequence[Delta]  # none while a character, a marker, a stop string or a call is unfinished
    logprob: Logprob | None
    top_logprobs: tuple[Logprob, ...]


class Reply:
    """To be read on `loop`. Making it submits the request, which blocks: do that elsewhere.

    Its attributes describe the pieces that have been read. With no parser it only fills the cache, and says nothing.
    """

    def __init__(
        self,
        engine: Engine,
        request: Request,
        plan: Plan,
        asked: ChatRequest,
        parser: ReplyParser | None,
        vocabulary: Vocabulary,
        loop: asyncio.AbstractEventLoop,
    ):
        self.plan, self._asked, self._engine, self._request = plan, asked, engine, request
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self.usage: Usage | None = None
        self.miss: dict[str, object] | None = None  # known once the reply has ended
        self.missed_message: int | None = None  # the same place, among the chat messages
        self.first_token_at_s = 0.0
        self._progress = deque[tuple[int, int]](maxlen=1)  # apart, so that the engine's request holds no history
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []
        self._explanation: JsonDict | None = None
        self._is_cancelled = False
        self._parser = parser
        self._vocabulary = vocabulary
        self._updates = Updates(loop)
        self._submit(plan)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._cancel()

    @property
    def progress(self) -> tuple[int, int] | None:
        """Of the prompt: tokens computed, and in all."""
        return self._progress[0] if self._progress else None

    @property
    def has_news(self) -> bool:
        """Whether `next_piece` would not have to wait for the engine."""
        return not self._updates.ready.empty()

    async def next_piece(self, timeout_s: float | None = None) -> ReplyPiece | None:
        """None if no token comes in time."""
        try:
            async with contextlib.nullcontext() if self.has_news else asyncio.timeout(timeout_s):
                update = await self._updates.ready.get()
        except TimeoutError:
            return None
        if isinstance(update, TooCostlyError) and (rebuild := self.plan.rebuild):
            await asyncio.to_thread(lambda: self._submit(rebuild()))
            return await self.next_piece(timeout_s)
        if isinstance(update, PromptError):  # from the guide
            raise ApiError(str(update), self._asked.own_fields.get(update.field or "", update.field))
        if isinstance(update, ApiError):
            raise update
        if isinstance(update, UnavailableError):
            raise ApiError(str(update), code="unavailable", status=503, headers={"Retry-After": "2"})
        if isinstance(update, BaseException):
            _logger.error("A request failed in the engine: %r", update)
            raise ApiError("The engine failed; the server's log says why.", code="engine_error", status=500)
        piece = self._piece(update)
        if self.finish and update.usage.miss:  # a plain prompt has yet to find its messages, which may take a while
            self.miss = await asyncio.to_thread(self._locate, update.usage.miss)
        if self.finish and self._asked.conversation.explain:
            self._explanation = await asyncio.to_thread(self.plan.explanation, self._vocabulary)
        return piece

    def abort(self, error: ApiError) -> None:
        """Stops the work, and raises `error` to the reader."""
        self.cancel()
        self._updates.put(error)

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string if self._parser and self.finish == "stop_string" else None

    @property
    def malformed_calls(self) -> int:
        return self._parser.malformed_calls if self._parser else 0

    def input_usage(self) -> tuple[int, dict[str, int]]:
        """The input tokens, and their details, which are empty until the first token."""
        usage, derived = self.usage, self.plan.derived
        if usage is None:
            return self.plan.input_tokens, {}
        return usage.active_tokens if derived else usage.history_tokens, {
            "cached_tokens": usage.reused_active_tokens if derived else usage.cached_tokens,
            "repos_tokens": usage.repos_tokens,
            "drop_skipped_tokens": usage.drop_skipped_tokens,
            "computed_tokens": usage.computed_tokens,
            "history_tokens": usage.history_tokens,
            "active_tokens": usage.active_tokens,
        }

    def cache_fields(self) -> dict[str, object]:
        """What every dialect adds to a reply, where there is something to say."""
        plan, fields = self.plan, dict[str, object]()
        if plan.policy or (plan.decisions and not self._asked.conversation.rule):
            operations = self._asked.transcript.to_wire(plan.decisions) | self._happenings()
            fields["cache_operations"] = {"policy": plan.policy and str(plan.policy)} | operations
        extras = {"cache_miss": self.miss, "cache_explanation": self._explanation}
        return fields | {name: value for name, value in extras.items() if value}

    def _happenings(self) -> JsonDict:
        if not (done := self.plan.happenings):
            return {}
        recalled, cut = (sorted({*map(self._asked.transcript.own_index, each)}) for each in (done.recalled, done.cut))
        return {
            name: value for name, value in {"rebuilt": done.rebuilt, "recalled": recalled, "cut": cut}.items() if value
        }

    def _submit(self, plan: Plan) -> None:
        self.plan, most_tokens = plan, plan.active_tokens if plan.rebuild else None
        progress = self._progress
        request = replace(
            self._request,
            tokens=plan.tokens,
            operations=plan.operations,
            left_out=plan.left_out,
            most_computed_tokens=most_tokens,
            hear_progress=lambda done, whole: progress.append((done, whole)),
        )
        try:
            self._cancel = self._engine.submit(request, self._updates.put)
        except UnsupportedError:
            if not plan.rebuild:
                raise
            self._submit(plan.rebuild())
        if self._is_cancelled:
            self._cancel()

    def _locate(self, miss: Miss) -> dict[str, object]:
        index = self.missed_message = self.plan.message_at(miss.index)
        message = None if index is None else self._asked.transcript.own_index(index)
        return {"reason": miss.reason, "message": message, "token": miss.index}

    def _piece(self, update: Update) -> ReplyPiece:
        self.usage = update.usage
        self.first_token_at_s = self.first_token_at_s or time.monotonic()
        if self._parser is None:
            self.finish = "length"
            return ReplyPiece((), None, ())
        self.output_tokens += 1
        deltas = [] if update.finish_reason == "stop" else self._parser.add(update.token)
        if ended := update.finish_reason or self._parser.stop_string:
            deltas += self._parser.finish(cut=update.finish_reason == "length")
        self._deltas += deltas
        self._tokens += [] if update.finish_reason == "stop" else [update.token]
        if any(isinstance(delta, ReasoningDelta) for delta in deltas):
            self.reasoning_tokens = self.output_tokens
        if ended:
            self.finish = self._why_it_ended(update, self._parser)
            self.cancel()
            if self.plan.hear_reply:
                self.plan.hear_reply(
                    self._tokens, self.message(), update.finish_reason == "stop" and not self.stop_string
                )
        spell = self._vocabulary.token_bytes
        logprob = None if update.logprob is None else Logprob(spell(update.token), update.logprob)
        return ReplyPiece(deltas, logprob, tuple(Logprob(spell(token), value) for token, value in update.top_logprobs))

    def message(self) -> Message:
        """As far as it has been read. Its calls have no ids, which the dialects make up."""
        calls = [
            {"function": {"name": each.name, "arguments": each.arguments}}
            for each in self._deltas
            if isinstance(each, WholeCall)
        ]
        text, reasoning = (
            "".join(each.text for each in self._deltas if isinstance(each, kind))
            for kind in (TextDelta, ReasoningDelta)
        )
        return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": calls}

    def _why_it_ended(self, update: Update, parser: ReplyParser) -> Finish:
        if update.finish_reason == "length" and not parser.stop_string:
            return "length"
        if any(isinstance(delta, WholeCall) for delta in self._deltas):
            return "calls"
        return "stop_string" if parser.stop_string else "end"
