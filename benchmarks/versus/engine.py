"""What the operations cost. These rows drive the engine itself, since their operations fall between any two tokens."""

import time
from collections.abc import Iterator, Sequence
from statistics import median

from akv.system.contract import Operation, Request, Sampling
from akv.system.embedded.loop import Loop
from akv.system.model.load import load_engine
from versus.race import race
from versus.rates import DECODE_TOKENS
from versus.servers import Timing
from versus.setup import Setup
from versus.table import Row

_EXTENTS, _KEPT_TOKENS, _DROPPED_TOKENS = 200, 20, 10


def timed(engine: Loop, tokens: list[int], operations: Sequence[Operation] = (), output_tokens: int = 1) -> Timing:
    sampling = Sampling(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    started = time.perf_counter()
    engine.add(engine.prepare(Request(tokens, operations, sampling)))
    while not (outcomes := engine.step()):
        pass
    first_token_s = time.perf_counter() - started
    while engine.busy:
        engine.step()
    return Timing(outcomes[0][1].usage.computed_tokens, output_tokens, first_token_s, time.perf_counter() - started)


def extents_and_restoration(setup: Setup) -> Iterator[Row]:
    count, block = setup.scaled(_EXTENTS), _DROPPED_TOKENS + _KEPT_TOKENS
    cut, whole = (
        load_engine(setup.model, device="cpu", kernels="native", cache_tokens=count * block + 4096, drafts=False)
        for _ in range(2)
    )

    def new(tokens: int) -> list[int]:
        return setup.random.choices(range(whole.vocabulary), k=tokens)

    # After each block its first part is dropped and the gap closed, so that every extent has a shift of its own.
    history, prompt_end = new(count * block), new(1)
    cuts = [Operation(at + block, ((at, at + _DROPPED_TOKENS),), True) for at in range(0, len(history), block)]
    restored_s, plain_s = _step_by_step(history + prompt_end, [(cut, cuts), (whole, [])])
    work = f"cold restoration of {len(history):,} tokens, {count} drops"
    yield Row(work, "s", restored_s, plain_s, "AKV, no operations", target=1)

    def decode(side: tuple[Loop, list[int], list[Operation]]) -> float:
        engine, tokens, operations = side
        timing = timed(engine, tokens + new(1), operations, setup.scaled(DECODE_TOKENS) + 1)
        return (timing.output_tokens - 1) / (timing.whole_s - timing.first_token_s)

    start = history[: count * _KEPT_TOKENS]
    result = race(setup, "extents", decode, {"many": (cut, history, cuts), "AKV, one extent": (whole, start, [])}, {})
    yield result.row(f"decode at depth {len(start):,} in {count} extents", "many", "AKV, one extent", target=0.95)

    waits: dict[bool, list[float]] = {True: [], False: []}
    for stop in range(2, 2 + 8 * setup.rounds):
        for reposition, seconds in waits.items():
            operation = Operation(len(start), ((stop - 1, stop),), reposition)
            seconds.append(timed(whole, start + new(1), [operation]).whole_s)
    moved, unmoved = (1000 * median(seconds) for seconds in waits.values())
    yield Row(f"a token after repositioning {len(start):,}", "ms", moved, unmoved, "AKV, the drop alone", target=0.95)


def _step_by_step(tokens: list[int], sides: list[tuple[Loop, list[Operation]]]) -> list[float]:
    """The seconds that each engine spends on its request, when they take their steps in turn."""
    seconds = []
    for engine, operations in sides:
        started = time.perf_counter()
        engine.add(engine.prepare(Request(tokens, operations, Sampling(max_tokens=1))))
        seconds.append(time.perf_counter() - started)
    while any(engine.busy for engine, _ in sides):
        for number, (engine, _) in enumerate(sides):
            started = time.perf_counter()
            engine.step()
            seconds[number] += time.perf_counter() - started
    return seconds
