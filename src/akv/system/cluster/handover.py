"""What changes in the protocol when a router sends each request to a prefill worker, and then to a decode worker.

The router overwrites `kv_transfer_params`: the prefill worker's with its own, and the decode worker's with what the
prefill worker answered. So our message travels in `vllm_xargs`, which both are given.

Only the prefill worker has a store. It carries out a plan as any replica would, and vouches for it in its answer. The
decode worker fetches the whole prompt's entries from it, and so needs to know nothing of operations.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from akv.system.cluster.protocol import FIELD, Handshake, Report, SegmentPlan

PREFILLED = "akv_prefilled"  # from the prefill worker: the `cache_salt` of the plan that it carried out
LEASE_END = "akv_lease_end"  # from the prefill worker: until when its blocks are safe to fetch, by the wall clock
DECODER = "akv_decoder"  # from the decode worker: its own answer to a probe, beside the prefill worker's


class Leases:
    """A prefill worker reuses blocks that it has not heard of for `seconds`, and vLLM would fetch them all the same.

    A decode worker that takes steps sends a heartbeat every sixth of that time, which is good for two thirds of it.
    Both spans are cut short here, to allow for the fetch and for clocks that differ.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.ends: dict[str, float] = {}  # by request, on a decode worker

    def grant(self, now: float) -> float:
        return now + self._seconds * 2 / 3

    def renew(self, now: float) -> None:
        """At each step."""
        for name, end in self.ends.items():
            if now < end:
                self.ends[name] = max(end, now + self._seconds / 3)

    def holds(self, name: str, now: float) -> bool:
        return now < self.ends[name]


def carried(body: Mapping[str, Any]) -> dict[str, Any]:
    """With its message, if it has one, where such a router leaves it alone."""
    body = dict(body)
    if params := body.pop("kv_transfer_params", None):
        body["vllm_xargs"] = {FIELD: json.dumps(params[FIELD])}
    return body


def joined(prefiller: Report, decoder: Report) -> Report:
    """The pair, as one replica."""
    ours, theirs = prefiller.handshake, decoder.handshake
    refusal = ours.refusal or theirs.refusal
    if not refusal and ours.identity != theirs.identity:
        refusal = "its prefill and decode workers differ in weights, dtype or quantization"
    window, cache = min(ours.window_tokens, theirs.window_tokens), min(ours.cache_tokens, theirs.cache_tokens)
    return replace(prefiller, handshake=replace(ours, refusal=refusal, window_tokens=window, cache_tokens=cache))


def objection(
    plan: SegmentPlan, decoder: Handshake, prompt: Sequence[int], salt: str | None, params: Mapping[str, Any]
) -> str | None:
    """Why a decode worker must not answer. `params` are what the prefill worker gave the router."""
    if decoder.refusal:
        return decoder.refusal
    if plan.identity != decoder.identity:
        return "it was made for another model"
    if salt != plan.salt or plan.prompt().tolist() != list(prompt):
        return "its prompt or its cache_salt is not the plan's"
    if params.get(PREFILLED) != salt or not (params.get("do_remote_prefill") and params.get("remote_block_ids")):
        return "no prefill worker has carried it out"
    return None
