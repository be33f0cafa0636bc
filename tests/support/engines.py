"""Each engine on a small model, beside what its answers must be: the subjects of tests/system/test_contract.py.

To add one, write a context manager that is given an empty folder and yields a `Rig`, and list it in `RIGS`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

import numpy as np

from akv.system.cache import History
from akv.system.cluster.engine import VllmEngine
from akv.system.cluster.launch import running_vllm
from akv.system.cluster.meeting import Expectation
from akv.system.cluster.protocol import config_digest
from akv.system.cluster.upstream import Upstream
from akv.system.embedded.engine import EmbeddedEngine
from akv.system.model.load import load_engine
from tests.support import fake_vllm, llama, real_vllm
from tests.support.exactness import TOLERANCE, reference
from tests.support.families import HYBRID
from tests.support.replica import CONFIG, Literal, Replica
from tests.support.schedules import execute
from tests.support.tiny import VOCABULARY, save_tiny_model, tiny_model

WINDOW = 512
CACHE_TOKENS = 1024
STOP_TOKENS = frozenset(range(2, VOCABULARY, 5))


@dataclass(frozen=True)
class Rig:
    start: Callable  # () -> a context manager of a new engine, with `WINDOW` and `STOP_TOKENS`
    rows: Callable  # (tokens, operations, reply), all tuples -> log-probabilities before and after each reply token
    tolerance: float
    kept_tokens: int = CACHE_TOKENS  # other conversations of this many tokens in all push an idle one out
    places_checkpoints: bool = True  # or a hybrid is only sure to have a state at its last operations
    takes: Callable = lambda history: True  # whether it carries out these tokens and operations


@contextlib.contextmanager
def embedded(folder, **settings):
    settings["max_position_embeddings"] = WINDOW
    save_tiny_model(folder, **settings)

    def start():
        options = {"device": "cpu", "dtype": "float32", "cache_tokens": CACHE_TOKENS, "stop_tokens": STOP_TOKENS}
        return contextlib.closing(EmbeddedEngine(load_engine(str(folder), **options)))

    yield Rig(start, partial(reference, tiny_model(**settings)), TOLERANCE, 2 * CACHE_TOKENS)


def engine_on_fake(server, stop_tokens=(), **expected):
    """To be used in a `with`."""
    expectation = Expectation(config_digest(CONFIG), **expected)
    return contextlib.closing(VllmEngine(Upstream(server.url), expectation, stop_tokens))


@contextlib.contextmanager
def on_fake_vllm(_):
    def rows(tokens, operations, reply):
        state = Literal()
        return [execute(state, tokens, operations), *(state.append([token]) for token in reply)]

    with fake_vllm.serving() as server:
        server.reset(Replica(CACHE_TOKENS, window_tokens=WINDOW))
        yield Rig(partial(engine_on_fake, server, STOP_TOKENS), rows, 1e-9)


@contextlib.contextmanager
def on_real_vllm(folder):
    model, token_bytes = save_tiny_model(folder / "model", head_dim=32), 2 * 2 * 2 * 32 * 4
    flags = [f"--max-model-len={WINDOW}"]
    with real_vllm.started(model, *flags, log=folder / "log", store_bytes=CACHE_TOKENS * token_bytes) as vllm:
        start = partial(running_vllm, str(model), STOP_TOKENS, vllm.url)
        yield Rig(start, partial(reference, tiny_model(head_dim=32)), 1e-3)


@contextlib.contextmanager
def on_llamacpp(folder, family="llama"):
    model, file = llama.tiny_gguf(folder, family)
    flags = ["-c", str(2 * WINDOW), "-np", "2"]
    start = partial(llama.started, file, *flags, stop_tokens=STOP_TOKENS, spill_bytes=2 * CACHE_TOKENS * 512)
    rig = Rig(start, partial(reference, model), llama.TOLERANCE, 5 * CACHE_TOKENS)
    yield rig if family == "llama" else replace(rig, places_checkpoints=False, takes=_never_drops_all)


def _never_drops_all(tokens_and_operations):
    history = History(*tokens_and_operations)
    return all(history.dropped_at[: each.index].max() > each.index for each in history.operations)


RIGS = {
    "embedded": embedded,
    "embedded-hybrid": partial(embedded, **HYBRID["qwen3.5"]),
    "fake-vllm": on_fake_vllm,
    "llamacpp": on_llamacpp,
    "llamacpp-hybrid": partial(on_llamacpp, family="qwen3.5"),
}
HEAVY_RIGS = {"vllm": on_real_vllm}  # run only when AKV_TEST_ENGINES names them


def submit(engine, request):
    outcomes = SimpleQueue()
    engine.submit(request, outcomes.put)
    return outcomes


def collect(outcomes, patience_s=60):
    """A reply's updates. Raises the error that ends it."""
    updates = []
    while not (updates and updates[-1].finish_reason):
        if isinstance(outcome := outcomes.get(timeout=patience_s), Exception):
            raise outcome
        updates.append(outcome)
    return updates


def said(updates):
    return [update.token for update in updates]


class Multiples:
    """A guide that allows the multiples of each number in turn, in an array shorter than the vocabulary."""

    def __init__(self, *numbers):
        self.chosen, self._numbers = [], numbers

    def allowed(self):
        return np.arange(VOCABULARY - 9) % self._numbers[len(self.chosen) % len(self._numbers)] == 0

    def advance(self, token):
        assert self.allowed()[token]
        self.chosen.append(token)
