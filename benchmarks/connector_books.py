"""CPU time that the connector's books take in vLLM's scheduler loop, late in a long rolling conversation."""

import json
import statistics
import time
from dataclasses import fields

import numpy as np

from akv.system.cache import History, Operation
from akv.system.cluster.connector.ledger import Ledger
from akv.system.cluster.planning import recent_segments
from akv.system.cluster.protocol import Handshake, Probe, Segments, plan_for, read_request

SYSTEM_TOKENS, TURN_TOKENS, TURNS, KEPT_TURNS = 2000, 1000, 198, 30
BLOCK_TOKENS = 16  # vLLM's on a GPU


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
        ledger.load("turn", ledger.stored_tokens("turn"))
        ledger.finish("turn", plan["prompt"])
        ledger.saved("turn")
        probe_s.append(probed - began)
        plan_s.append(time.process_time() - probed)
    print(f"{len(history)} tokens, {len(operations)} operations, {history.active_tokens} active")
    print(f"probe {1e3 * statistics.median(probe_s[-9:]):.1f} ms, plan {1e3 * statistics.median(plan_s[-9:]):.1f} ms")


if __name__ == "__main__":
    main()
