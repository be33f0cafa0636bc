"""The core that every dialect calls: a chat request in, the pieces of a reply out. It knows no wire format."""

import asyncio
import contextlib
import hashlib
import json
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from akv.agent.language import Policy, PolicyError, settings_of
from akv.planning import Conversation, Plan, Planner
from akv.prompt import Allowance, OversizedError, PromptError, Renderer, normalise_message
from akv.prompt.replies import Replies
from akv.system.api.body import COUNTED_TOKENS
from akv.system.api.defaults import ModelDefaults
from akv.system.api.dialects.transcript import ChatRequest
from akv.system.api.errors import ApiError, shutting_down
from akv.system.api.intake import Check, Intake
from akv.system.api.overflow import overflow_error, oversized_error
from akv.system.api.reply import Reply
from akv.system.contract import Engine, Generation, Request, Stats, TooLongError, UnsupportedError


class Chat:
    def __init__(
        self,
        model: str,
        renderer: Renderer,
        engine: Engine,
        *,
        name: str | None = None,
        replies: Replies | None = None,
        policy: Policy | None = None,
        defaults: ModelDefaults | None = None,
        max_queue: int = 256,
        spill_dir: Path | None = None,
    ):
        """`name` is what clients call the model, and `policy` runs on requests that bring no operations."""
        self.model = name or model
        self.root = str(Path(model).resolve()) if Path(model).is_dir() else model
        self.traits, self.window = engine.traits, engine.traits.window
        self.defaults = defaults or ModelDefaults()
        self.created_s = int(time.time())
        self.renderer = renderer
        self._engine = engine
        self._replies = replies or Replies(renderer)
        self._stop_tokens = {*renderer.stop_tokens, *self._replies.stop_tokens, *self.defaults.stop_tokens}
        self.policy = policy
        if policy:  # a reserve that the window cannot hold is the operator's to hear of, not each client's
            settings_of(policy).reserve_in(self.traits.room_tokens)
            if self.traits.operations == "refused" and policy.name not in ("auto", "full"):
                raise PolicyError(f"only auto and full can run here ({self.traits.description})")
        self.planner = Planner(renderer, self.traits, spill_dir and spill_dir / "lineages")
        self._under_way: weakref.WeakSet[Reply] = weakref.WeakSet()
        self._max_queue = max_queue
        self.intake = Intake(max_queue)
        self._arriving: set[asyncio.Timeout] = set()
        self._draining = self._closed = False

    @property
    def engine_alive(self) -> bool:
        return self._engine.alive

    def stats(self) -> Stats:
        """The engine's, with the requests on their way to it among those that wait."""
        stats = self._engine.stats()
        return replace(stats, waiting=stats.waiting + len(self.intake))

    def check_available(self) -> None:
        if self._draining:
            raise shutting_down()
        if not self._engine.alive:
            raise ApiError("The engine has stopped; the server's log says why.", code="unavailable", status=503)

    @contextlib.asynccontextmanager
    async def arriving(self) -> AsyncIterator[None]:
        """Around the reading of a request, which a shutdown does not wait for. One that has been read has a place."""
        self.check_available()
        try:
            async with asyncio.timeout(None) as reading:
                self._arriving.add(reading)
                try:
                    yield
                finally:
                    self._arriving.discard(reading)
        except TimeoutError:
            raise shutting_down() from None
        self.check_available()
        if self.stats().waiting >= self._max_queue:
            message = f"The server's queue is full, with {self._max_queue} requests waiting."
            raise ApiError(message, code="queue_full", status=429, headers={"Retry-After": "2"})

    async def plan(self, request: ChatRequest, tenant: str = "") -> Plan:
        """The tokens and operations of a request, which is not run, and need not fit."""
        request = self._completed(request, tenant)
        if all(message["role"] != "assistant" for message in request.conversation.messages):  # a text to be measured
            request = replace(request, conversation=replace(request.conversation, policy=None))
        return await self.intake.run(partial(self._plan, request, max(self.window, COUNTED_TOKENS), remember=False))

    async def start(self, request: ChatRequest, tenant: str = "", session: str = "") -> Reply:
        """Raises `ApiError` for anything that is wrong with the request. The caller must cancel the reply.

        `session` is the client's own name for the conversation.
        """
        submit = partial(self._submit, self._completed(request, tenant), session, asyncio.get_running_loop())
        reply = await self.intake.run(submit, undo=lambda late: late.cancel())
        self._under_way.add(reply)
        if self._closed:
            reply.abort(shutting_down())
        return reply

    def drain(self) -> None:
        """Refuses new requests, and those that have not arrived whole."""
        self._draining = True
        while self._arriving:
            self._arriving.pop().reschedule(0)

    def close(self) -> None:
        """Also ends the replies under way, with an error that clients retry."""
        self.drain()
        self._closed = True
        self.intake.close()
        for reply in self._under_way:
            reply.abort(shutting_down())

    def _completed(self, request: ChatRequest, tenant: str) -> ChatRequest:
        own = request.conversation
        policy = own.policy or self.policy or request.last_policy
        return replace(request, conversation=replace(own, policy=policy, salt=tenant + own.salt))

    def _plan(self, request: ChatRequest, most_tokens: int, check: Check, *, remember: bool = True) -> Plan:
        with _blaming(request, self.window):
            return self.planner.plan(request.conversation, Allowance(most_tokens, check=check), remember=remember)

    def _submit(self, request: ChatRequest, session: str, loop: asyncio.AbstractEventLoop, check: Check) -> Reply:
        for token, _ in request.sampling.logit_bias:
            if self.renderer.tokenizer.backend_tokenizer.id_to_token(token) is None:
                raise ApiError(f"logit_bias: the model has no token {token}.", "logit_bias")
        plan, conversation = self._plan(request, self.window, check), request.conversation
        opening, only_warms = plan.find_opening(), request.sampling.max_tokens == 0
        sampling = replace(request.sampling, cut_to_fit=True) if plan.policy else request.sampling
        sampling = replace(sampling, max_tokens=1) if only_warms else sampling
        callable_tools = [tool for tool in conversation.tools if request.constraint.allows(tool["function"]["name"])]
        name = _routing_key(conversation, session)
        try:
            with _blaming(request, self.window):
                guide = None
                if self._replies.enforces(conversation.tools, request.constraint) and not only_warms:
                    # The engine would say so too, but only once the grammar had been paid for.
                    Generation(Request(plan.tokens, plan.operations, sampling), self.traits)
                    guide = self._replies.guide(
                        opening, conversation.tools, request.constraint, self._stop_tokens, check=check
                    )
            parser = (
                None
                if only_warms
                else self._replies.parser(opening, callable_tools, request.stop, constraint=request.constraint)
            )
            check()
            tokens = Request(plan.tokens, plan.operations, sampling, conversation.salt, guide, name)
            if parser and not guide:
                tokens = replace(tokens, guard=self._replies.guard(opening, callable_tools, self._stop_tokens))
            return Reply(self._engine, tokens, plan, request, parser, self.renderer.vocabulary, loop)
        except TooLongError as error:
            raise overflow_error(error, request, plan.decisions) from error
        except UnsupportedError as error:
            raise ApiError(str(error), request.transcript.name, code="unsupported_parameter") from error


def _routing_key(conversation: Conversation, session: str) -> str:
    """A name by which a router sends each turn to the replica that has its cache.

    It comes from the client's `session`, or else from all that comes before the first reply to a user: every turn
    repeats that, and agents that share a system prompt differ in it.
    """
    opening: list[tuple[str, str]] = []
    for given in () if session else (conversation.rule or conversation).messages:
        message = normalise_message(given, "")
        if message["role"] == "assistant" and any(role == "user" for role, _ in opening):
            break
        opening.append((message["role"], message["content"]))
    return hashlib.sha256(json.dumps([conversation.salt, session, opening]).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _blaming(request: ChatRequest, window: int) -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        raise overflow_error(error, request, ()) from error
    except OversizedError as error:
        raise oversized_error(error, request, window) from error
    except PromptError as error:
        raise ApiError(str(error), request.own_fields.get(error.field or "", error.field)) from error
    except PolicyError as error:
        raise ApiError(f"cache_policy: {error}", "cache_policy") from error
