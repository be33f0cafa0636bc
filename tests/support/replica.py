"""vLLM in small: the connector's own books, around a model that hashes all that each token sees and how far away."""

import uuid
from collections import Counter
from dataclasses import replace

import numpy as np

from akv.system.cluster.connector.ledger import Ledger
from akv.system.cluster.protocol import Handshake, config_digest

VOCABULARY = 259
LOGIT_OFFSET = 20
CONFIG = {"model_type": "llama"}


def entry_of(token, position, seen, state=0):
    """`seen` are pairs of an entry and its position. A hybrid's `state` is the entry before, dropped or not."""
    return hash((int(token), state, *((entry, int(position - place)) for entry, place in seen)))


def logprobs_of(entry):
    logits = 2 * np.random.default_rng(entry % 2**64).standard_normal(VOCABULARY)
    return logits - np.logaddexp.reduce(logits)


def choose(logprobs, fields, random, prompt=(), output=()):
    """Its logits are the log-probabilities plus `LOGIT_OFFSET`."""
    scores = logprobs + LOGIT_OFFSET
    assert len(fields.get("logit_bias") or {}) <= 1024
    for token, bias in (fields.get("logit_bias") or {}).items():
        scores[int(token)] += bias
    for token in {*prompt, *output} & set(range(len(scores))) if fields.get("repetition_penalty", 1) != 1 else ():
        scores[token] *= fields["repetition_penalty"] ** -np.sign(scores[token])
    for token, count in Counter(output).items():
        scores[token] -= count * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
    if min_p := fields.get("min_p"):
        scores[scores < scores.max() + fields["temperature"] * np.log(min_p)] = -np.inf
    if allowed := fields.get("allowed_token_ids"):
        scores[np.setdiff1d(np.arange(len(scores)), allowed)] = -np.inf
    return int((scores + fields.get("temperature", 0) * random.gumbel(size=len(scores))).argmax())


class Literal:
    """The three operations, one token at a time. A sliding window goes by position."""

    def __init__(self, window=None, is_hybrid=False):
        self._is_hybrid, self._state = is_hybrid, 0
        self._window, self._active, self._length, self._position = window or np.inf, {}, 0, 0

    def append(self, tokens):
        for token in tokens:
            seen = [each for each in self._active.values() if self._position - each[1] < self._window]
            entry = entry_of(token, self._position, seen, self._state)
            self._state = entry * self._is_hybrid
            self._active[self._length] = entry, self._position
            self._length, self._position = self._length + 1, self._position + 1
        return logprobs_of(entry)

    def drop(self, indices):
        self._active = {index: each for index, each in self._active.items() if index not in indices}

    def reposition(self):
        self._active = {index: (each[0], place) for place, (index, each) in enumerate(self._active.items())}
        self._position = len(self._active)


class MissError(Exception):
    pass


class Replica:
    def __init__(self, store_tokens=10_000, **settings):
        sizes = {"window_tokens": 2048, "cache_tokens": 10_000, "store_tokens": store_tokens, "token_bytes": 8}
        names = {"identity": "weights", "model": "tiny", "dtype": "float32", "akv_version": "0", "vllm_version": "0.0"}
        shape = {"sliding_windows": (), "tensor_parallel_size": 1, "data_parallel_size": 1}
        handshake = Handshake(None, "", config_digest(CONFIG), failure_policy="fail", **sizes, **names, **shape)
        self.handshake = replace(handshake, has_sinks=True, **settings)  # as with them, a run's length shows
        self.computed_tokens = 0  # of prompts
        self.restart()

    def restart(self):
        self.ledger, self._stored = Ledger(replace(self.handshake, replica=uuid.uuid4().hex)), {}

    def generate(self, plan, fields):
        """Yields each token with the distribution that it was drawn from. A sliding window goes by entries."""
        ledger, stored, name, tokens = self.ledger, self._stored, uuid.uuid4().hex, plan.prompt().tolist()
        window, random = min(self.handshake.sliding_windows, default=2**31), np.random.default_rng(fields.get("seed"))
        cache, state, is_hybrid = [], 0, self.handshake.checkpoint_tokens > 0
        try:
            ledger.arrive(name, plan, tokens, plan.salt)
            if ledger.stored_tokens(name) is None:
                raise MissError(ledger.failures.get(name, "no room"))
            load = ledger.load(name, ledger.stored_tokens(name))
            cache = [(stored[slot][0], stored[slot][1] + turn) for slot, turn in zip(*load[1:3], strict=True)]
            if load.state:
                (state,) = {stored[slot] for slot in load.state.slots}
            self.computed_tokens += len(tokens) - len(cache)
            for made in range(plan.max_tokens):
                for place in range(len(cache), len(tokens)):
                    cache.append((entry_of(tokens[place], place, cache[max(place - window + 1, 0) :], state), place))
                    state = cache[-1][0] * is_hybrid
                logprobs = logprobs_of(cache[-1][0])
                tokens.append(
                    choose(logprobs, fields, random, tokens[: len(tokens) - made], tokens[len(tokens) - made :])
                )
                yield tokens[-1], logprobs
        finally:
            if save := ledger.finish(name, tokens[: len(cache)]):
                stored.update((slot, cache[place]) for place, slot in zip(save.places, save.slots, strict=True))
                stored.update(dict.fromkeys(save.state.slots if save.state else (), state))
                ledger.saved(name)
