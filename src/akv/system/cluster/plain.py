"""A request to a vLLM whose cache cannot be edited. It has no operations, and vLLM's prefix cache does the rest."""

import hashlib
from dataclasses import replace

from akv.system.cluster.job import Job
from akv.system.cluster.upstream import Drawn, PlainPrompt
from akv.system.contract import TooCostlyError, Update, Usage


class PlainJob(Job):
    """A prompt counts as computed until vLLM says how much of it was cached, which it does when a stretch ends."""

    async def _restore(self) -> None:
        if (most := self._generation.most_computed_tokens) is not None and len(self._history) > most:
            raise TooCostlyError  # there is no asking what is cached

    def _plan(self, place: int, max_tokens: int) -> PlainPrompt:
        salt = hashlib.sha256(self._request.salt.encode(errors="surrogatepass")).hexdigest()
        if not place and self._request.guide:  # a stretch that a guide cuts short would never say what was cached
            max_tokens = 1
        return PlainPrompt([*self._history.tokens.tolist(), *self.reply[:place]], salt, max_tokens)

    def _update(self, drawn: Drawn) -> Update:
        cached, length = self._cached_tokens, len(self._history)
        usage = Usage(cached, 0, 0, length - cached, length, length, reused_active_tokens=cached)
        return replace(self._generation.add(drawn.token, usage, drawn.logprob, drawn.top_logprobs), usage=usage)
