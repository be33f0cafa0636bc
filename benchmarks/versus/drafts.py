"""Decoding with drafts and without: recorded replies, text that copies nothing, and a model's own rewriting."""

import inspect
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from akv.agent import parse_policy
from akv.lab.traces import read_runs
from akv.planning import Conversation, Planner
from akv.system.contract import Request, Sampling
from akv.system.embedded.loop import Loop
from akv.system.embedded.scheduler import Scheduler
from akv.system.kernels import Layout
from akv.system.model.load import load_engine
from versus.race import race
from versus.reciting import Recording, reply_tokens
from versus.servers import NGRAMS
from versus.setup import PROSE, Setup
from versus.table import Row

_PROMPT_TOKENS, _REPLY_TOKENS = 4096, 256
_OFF = "AKV, no drafts"


class Reciter:
    """Times the decoding of given replies. That does not depend on the entries' values, so no prompt is computed."""

    def __init__(self, setup: Setup) -> None:
        slots = 2 * setup.config.max_position_embeddings
        engine = load_engine(setup.model, device="cpu", kernels="native", cache_tokens=slots)
        self._forward, self._is_decoding, self._vocabulary = engine.forward, False, engine.vocabulary
        first, storage = np.arange(64), engine.forward._attention.storage()
        engine.forward(first, first, Layout(first, np.array([(64, 1)]), np.array([(0, 64, 0)]), first), first[:1])
        for start in range(64, slots, 64):  # every slot gets an entry, since unwritten memory is too quick to read
            storage.put(start + first, storage.take(first))
        engine = replace(engine, forward=self._step)
        self.sides = {"AKV": engine, _OFF: replace(engine, scheduler=Scheduler(engine.scheduler.cache), sources=None)}

    def recite(self, engine: Loop, request: Request, reply: Sequence[int]) -> Counter[str]:
        """From the first token on. The time to index the prompt counts too."""
        sampling = Sampling(temperature=0, max_tokens=len(reply), ignore_eos=True)
        started = time.perf_counter()
        engine.add(sequence := engine.prepare(replace(request, sampling=sampling, guide=Recording(reply))))
        totals, self._is_decoding = Counter(seconds=time.perf_counter() - started), False
        while not engine.step():
            pass
        started, self._is_decoding = time.perf_counter(), True
        while engine.busy:
            totals.update(steps=1, tokens=len(engine.step()))
        totals["seconds"] += time.perf_counter() - started
        assert sequence.generation.reply == list(reply)
        return totals

    def _step(self, tokens: np.ndarray, positions: np.ndarray, layout: Layout, wanted: np.ndarray) -> np.ndarray:
        if self._is_decoding:
            return self._forward(tokens, positions, layout, wanted)
        return np.zeros((len(wanted), self._vocabulary), np.float32)


def recorded_replies(setup: Setup) -> Iterator[Row]:
    reciter, runs = Reciter(setup), read_runs(setup.arguments.coding_runs)
    sides = reciter.sides
    totals, timed = {name: Counter() for name in sides}, 0
    for timed, (request, reply) in enumerate(_turns(setup, sides["AKV"], runs), 1):
        for name in list(sides)[:: 1 if timed % 2 else -1]:
            totals[name] += reciter.recite(sides[name], request, reply)
    ours, plain = (each["tokens"] / each["seconds"] for each in totals.values())
    tokens, steps = totals["AKV"]["tokens"], totals["AKV"]["steps"]
    work = f"{timed} recorded replies of {len(runs)} runs, {tokens:,} tokens, {tokens / steps:.2f} a step"
    yield Row(work, "tokens/s", ours, plain, _OFF, target=1.6)


def nothing_to_copy(setup: Setup) -> Iterator[Row]:
    """The prompt's own tokens in a random order: there is always a match, and it is nearly always wrong."""
    reciter = Reciter(setup)
    prompt = setup.renderer.vocabulary.encode(PROSE[: 8 * _PROMPT_TOKENS]).ids[: setup.scaled(_PROMPT_TOKENS)]

    def speed(engine: Loop) -> float:
        done = reciter.recite(engine, Request(prompt), setup.random.choices(prompt, k=setup.scaled(_REPLY_TOKENS)))
        return done["tokens"] / done["seconds"]

    yield race(setup, "shuffled", speed, reciter.sides, {}).row("nothing to copy", "AKV", _OFF, target=0.97)


def _turns(setup: Setup, engine: Loop, runs: Sequence) -> Iterator[tuple[Request, list[int]]]:
    """Each request as `auto` plans it, with the recorded reply. The engine is shown the turns between them too."""
    renderer, policy, count = setup.renderer, parse_policy("auto"), 0
    planner = Planner(renderer, engine.traits)
    for run in runs[: max(1, round(len(runs) * setup.arguments.scale))]:
        for index in (index for index, message in enumerate(run.messages) if index and message["role"] == "assistant"):
            plan = planner.plan(Conversation(run.messages[:index], run.tools, policy=policy))
            request = Request(plan.tokens, plan.operations, conversation=run.name, left_out=plan.left_out)
            if (count := count + 1) % setup.arguments.every:
                engine.prepare(request)
                continue
            yield request, reply_tokens(renderer, run.messages[index])[: engine.window - plan.active_tokens]


def rewriting_a_file(setup: Setup) -> Iterator[Row]:
    """The model's own greedy reply, through HTTP. Each server is asked once, since llama.cpp remembers its replies."""
    source = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word))
    task = (
        "Rename the variable `space_left` to `room` in this function. Reply with the whole function, comments included."
    )
    messages, most_tokens = [{"role": "user", "content": f"{task}\n\n```python\n{source}```"}], setup.scaled(384)
    setting = setup.arguments.rewrite_setting
    peer = partial(setup.peer, setting, context_tokens=2048)
    starts = {"AKV": partial(setup.akv, drafts=True), _OFF: setup.akv, "llama.cpp, no drafts": peer}
    starts |= {f"llama.cpp, {name}": partial(peer, "--spec-type", *name.split()) for name in NGRAMS}
    speeds, lengths = {}, {}
    for name, start in starts.items():
        with start() as server:
            timing = server.ask(messages, most_tokens, ignore_eos=False)
        speeds[name] = (timing.output_tokens - 1) / (timing.whole_s - timing.first_token_s)
        lengths[name] = timing.output_tokens
    best, details = max(list(speeds)[3:], key=speeds.get), {"setting": setting, "speeds": speeds, "tokens": lengths}
    for other in (_OFF, "llama.cpp, no drafts", best):
        yield Row(
            f"rewriting, {lengths['AKV']} tokens", "tokens/s", speeds["AKV"], speeds[other], other, details=details
        )
