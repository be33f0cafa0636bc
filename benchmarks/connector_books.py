"""CPU time that the connector takes late in a long rolling conversation.

Its books are kept in vLLM's scheduler loop. Gathering a load from the store is the host's part of a copy to a GPU.
"""

import json
import statistics
import time
from dataclasses import fields

import numpy as np
import torch

from akv.system.cache import History, Operation
from akv.system.cluster.connector.ledger import Ledger
from akv.system.cluster.planning import recent_segments
from akv.system.cluster.protocol import Handshake, Probe, Segments, plan_for, read_request

SYSTEM_TOKENS, TURN_TOKENS, TURNS, KEPT_TURNS = 2000, 1000, 198, 30
BLOCK_TOKENS = 16  # vLLM's on a GPU
LAYERS, RANK_WIDTH, PIECE_TOKENS = 36, 256, 2048  # gpt-oss-120b's keys and values on one of four ranks


def gathering_gb_per_s(slots: np.ndarray) -> float:
    """As `Copier.load` does it, on one thread."""
    torch.set_num_threads(1)
    layers = [torch.ones(slots.max() + 1, RANK_WIDTH, dtype=torch.bfloat16) for _ in range(LAYERS)]
    staged, seconds = torch.empty(PIECE_TOKENS, RANK_WIDTH, dtype=torch.bfloat16), []
    for _ in range(5):
        began = time.perf_counter()
        for piece in torch.tensor(slots).split(PIECE_TOKENS):
            for stored in layers:
                torch.index_select(stored, 0, piece, out=staged[: len(piece)])
        seconds.append(time.perf_counter() - began)
    return len(slots) * LAYERS * staged[0].nbytes / statistics.median(seconds) / 1e9


def main() -> None:
    blank = dict.fromkeys(field.name for field in fields(Handshake))
    ledger = Ledger(
        Handshake(**blank | {"identity": "", "store_tokens": 2_000_000, "sliding_windows": (), "checkpoint_tokens": 0})
    )
    tokens = np.random.default_rng(0).integers(200_000, size=SYSTEM_TOKENS + TURNS * TURN_TOKENS)
    operations, probe_s, plan_s = [], [], []
    for start in range(SYSTEM_TOKENS, len(tokens), TURN_TOKENS):
        if (oldest := start - KEPT_TURNS * TURN_TOKENS) >= SYSTEM_TOKENS:
            operations.append(Operation(start, ((oldest, oldest + TURN_TOKENS),), reposition=True))
        history = History(tokens[: start + TURN_TOKENS], operations)
        segments = Segments(history)
        messages = (
            Probe(tuple(segments.pick(recent_segments(history)))),
            plan_for(history, segments, len(operations), "", 1),
        )
        probe, plan = (json.loads(json.dumps(message.body())) for message in messages)

        began = time.process_time()
        ledger.report(read_request(probe["kv_transfer_params"])).params()
        probed = time.process_time()
        ledger.arrive("turn", read := read_request(plan["kv_transfer_params"]), plan["prompt"], plan["cache_salt"])
        read.block_names(BLOCK_TOKENS)
        copy = ledger.load("turn", ledger.stored_tokens("turn"))
        ledger.finish("turn", plan["prompt"])
        ledger.saved("turn")
        probe_s.append(probed - began)
        plan_s.append(time.process_time() - probed)
    print(f"{len(history)} tokens, {len(operations)} operations, {history.active_tokens} active")
    print(f"probe {1e3 * statistics.median(probe_s[-9:]):.1f} ms, plan {1e3 * statistics.median(plan_s[-9:]):.1f} ms")
    print(f"gathering {len(copy.slots)} entries: {gathering_gb_per_s(copy.slots):.1f} GB/s")


if __name__ == "__main__":
    main()
