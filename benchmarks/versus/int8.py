"""Weights in 8 bits, against our own 16 and the peer's Q8_0."""

from collections.abc import Iterator
from contextlib import ExitStack

from versus.race import race
from versus.rates import PREFILL_TOKENS, Depth
from versus.setup import Q8_SETTINGS, Setup
from versus.table import Row


def against_16_bits(setup: Setup) -> Iterator[Row]:
    depth, room_tokens = Depth(setup), setup.scaled(PREFILL_TOKENS) + 1536
    with ExitStack() as stack:
        ours = {
            "AKV, int8": stack.enter_context(setup.akv("--quantize", "int8", cache_tokens=room_tokens)),
            "AKV, 16 bits": stack.enter_context(setup.akv(cache_tokens=room_tokens)),
        }
        peers = {name: stack.enter_context(setup.peer(name, context_tokens=room_tokens)) for name in Q8_SETTINGS}
        for server in (*ours.values(), *peers.values()):
            depth.fill(server)
        for work, speed, target, limit in (
            ("int8 prefill", depth.prefill, 1, None),
            ("int8 decode", depth.decode, 1.6, setup.limits.decode(setup.config, 32, bytes_a_weight=1 + 4 / 64)),
        ):
            result = race(
                setup, work, speed, ours, {name: peers[name] for name in setup.settings_for(work, Q8_SETTINGS)}
            )
            yield result.row(f"{work} at depth 0", "AKV, int8", "AKV, 16 bits", target=target, limit=limit)
            yield result.row(f"{work} at depth 0", "AKV, int8", limit=limit)
