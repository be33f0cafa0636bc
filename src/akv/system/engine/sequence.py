import numpy as np

from akv.system.cache import History, Usage
from akv.system.engine.sampling import Logits, Sampler, log_probabilities
from akv.system.request import Request, Update, output_room


class Sequence:
    """A request that is known to fit, on its way through the engine."""

    def __init__(self, request: Request, window: int, capacity: int, stop_tokens: frozenset[int]) -> None:
        self.salt = request.salt
        self.history = History(request.tokens, request.operations)
        self.replied_tokens = 0  # at the end of the history, after a pause
        self._sampling = request.sampling
        self._sampler = Sampler(request.sampling, request.guide)
        self._stop_tokens = frozenset() if request.sampling.ignore_eos else stop_tokens
        self._usage: Usage | None = None
        self.tokens_left = output_room(self.history, request.sampling, window, capacity)

    def next_update(self, logits: Logits, usage: Usage) -> Update:
        token = self._sampler.choose(logits)
        self.tokens_left -= 1
        self._usage = self._usage or usage  # the prompt's, also after a pause
        top = self._sampling.top_logprobs
        logprob, top_logprobs = (None, ()) if top is None else log_probabilities(logits, token, top)
        if token in self._stop_tokens:
            return Update(token, self._usage, "stop", logprob, top_logprobs)
        return Update(token, self._usage, None if self.tokens_left else "length", logprob, top_logprobs)

    def absorb(self, reply: list[int]) -> None:
        """Makes the reply so far part of the history, from which a paused sequence is restored like any other."""
        if reply:
            self.replied_tokens += len(reply)
            self.history = History(np.append(self.history.tokens, reply), self.history.operations)
