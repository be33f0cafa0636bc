"""The core that every dialect calls: a chat request in, the pieces of a reply out. It knows no wire format."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from akv.agent.language import Policy, PolicyError, schedule
from akv.agent.types import ChatMessageTokenLayout
from akv.prompt import PromptError, Renderer
from akv.prompt.replies import Replies
from akv.system.api.conversation import conversation_key
from akv.system.api.defaults import ModelDefaults
from akv.system.api.errors import ApiError
from akv.system.api.overflow import overflow_error
from akv.system.api.plan import ChatRequest, Plan, make_plan
from akv.system.api.reply import Reply
from akv.system.request import Request, TooLongError, UnsupportedError, Worker


class Chat:
    def __init__(
        self,
        model: str,
        window: int,
        renderer: Renderer,
        worker: Worker,
        *,
        name: str | None = None,
        replies: Replies | None = None,
        policy: Policy | None = None,
        defaults: ModelDefaults | None = None,
        max_queue: int = 256,
    ):
        """`name` is what clients call the model, and `policy` runs on requests that bring no operations."""
        self.model = name or model
        self.root = str(Path(model).resolve()) if Path(model).is_dir() else model
        self.window = window
        self.defaults = defaults or ModelDefaults()
        self.created_s = int(time.time())
        self._renderer = renderer
        self._worker = worker
        self._replies = replies or Replies(renderer)
        self._stop_tokens = {*renderer.stop_tokens, *self._replies.stop_tokens, *self.defaults.stop_tokens}
        self._policy = policy
        self._policy_window = min(window, worker.stats().capacity_tokens)  # active tokens must fit in the cache too
        if policy:  # a reserve that the window cannot hold is the operator's to hear of, not each client's
            schedule(
                policy, [{"role": "user"}], layout=lambda: ChatMessageTokenLayout((0,), 0), window=self._policy_window
            )
        self._under_way: weakref.WeakSet[Reply] = weakref.WeakSet()
        self._max_queue = max_queue
        self._being_read = 0
        self._draining = self._closed = False
        self.stats = worker.stats

    @property
    def engine_alive(self) -> bool:
        return self._worker.alive

    def check_available(self) -> None:
        if self._draining:
            raise _shutting_down()
        if not self._worker.alive:
            raise ApiError("The engine has stopped; the server's log says why.", code="unavailable", status=503)

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """For a request on its way to the engine, whose own waiting requests count too."""
        self.check_available()
        if self._being_read + self.stats().waiting >= self._max_queue:
            message = f"The server's queue is full, with {self._max_queue} requests waiting."
            raise ApiError(message, code="queue_full", status=429, headers={"Retry-After": "2"})
        self._being_read += 1
        try:
            yield
        finally:
            self._being_read -= 1

    def plan(self, request: ChatRequest) -> Plan:
        """The tokens and operations of a request, which is not run. It blocks: call it off the event loop."""
        with _blaming(request):
            return make_plan(request, self._renderer, self._policy, self._policy_window)

    async def start(self, request: ChatRequest, tenant: str = "", session: str = "") -> Reply:
        """Raises `ApiError` for anything that is wrong with the request. The caller must cancel the reply.

        `session` is the client's own name for the conversation.
        """
        reply = await asyncio.to_thread(self._submit, request, tenant, session, asyncio.get_running_loop())
        self._under_way.add(reply)
        if self._closed:
            reply.abort(_shutting_down())
        return reply

    def drain(self) -> None:
        """Refuses new requests."""
        self._draining = True

    def close(self) -> None:
        """Ends the replies under way with an error that clients retry, and refuses new ones."""
        self._draining = self._closed = True
        for reply in self._under_way:
            reply.abort(_shutting_down())

    def _submit(self, request: ChatRequest, tenant: str, session: str, loop: asyncio.AbstractEventLoop) -> Reply:
        plan = self.plan(request)
        opening = plan.prompt.opening
        with _blaming(request):
            guide = self._replies.guide(opening, request.tools, request.constraint, self._stop_tokens)
        callable_tools = () if request.constraint.tool_choice == "none" else request.tools
        parser = self._replies.parser(opening, callable_tools, request.stop)
        sampling = replace(request.sampling, cut_to_fit=True) if plan.policy else request.sampling
        salt = tenant + request.cache.salt
        conversation = conversation_key(request, salt, session)
        tokens = Request(plan.prompt.tokens, plan.operations, sampling, salt, guide, conversation)
        try:
            return Reply(self._worker, tokens, plan, parser, self._renderer.vocabulary, loop)
        except TooLongError as error:
            raise overflow_error(error, plan) from error
        except UnsupportedError as error:
            raise ApiError(str(error), plan.transcript.name, code="unsupported_parameter") from error


@contextlib.contextmanager
def _blaming(request: ChatRequest) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise ApiError(str(error), request.own_fields.get(error.field or "", error.field)) from error
    except PolicyError as error:
        raise ApiError(f"cache_policy: {error}", "cache_policy") from error


def _shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", code="unavailable", status=503)
