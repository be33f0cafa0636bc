# mypy: disable-error-code="import-not-found, misc"
"""The class that vLLM loads on separate prefill and decode workers: our connector beside its own NIXL transfer.

`MultiConnector` alone would give both of them the first one's handshake. `akv.system.cluster.handover` has the design.
"""

import copy
import json
import time
from dataclasses import dataclass, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from akv.system.cluster import handover, protocol
from akv.system.cluster.connector import hooks
from akv.system.cluster.connector.messages import Findings
from akv.system.cluster.protocol import FIELD, Probe, SegmentPlan

_DECODER_STORE_BYTES = 2**24  # it stores nothing, but its model is examined like any other


@dataclass
class Handshakes(base.KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, at start."""

    ours: Findings
    nixl: Any


class AKVSplitConnector(MultiConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(_with_both(vllm_config), role, kv_cache_config)
        self._ours, self._nixl = self._connectors
        self._decodes: bool = vllm_config.kv_transfer_config.kv_role == "kv_consumer"
        self._loaded_tokens: dict[str, int] = {}  # of each plan that is being decoded
        self._leases = handover.Leases(vllm_config.kv_transfer_config.get_from_extra_config("kv_lease_duration", 30))
        self._relayed: dict[str, Any] = {}  # the prefill worker's answer to each probe

    @classmethod
    def _get_connector_classes_and_configs(cls, vllm_config: Any) -> Any:
        return super()._get_connector_classes_and_configs(_with_both(vllm_config))

    def get_handshake_metadata(self) -> Handshakes:
        findings = self._ours.get_handshake_metadata()
        if self._kv_cache_config.has_mamba_layers:
            findings = replace(findings, refusal="NIXL hands a recurrent state over before a plan's last token")
        return Handshakes(findings, self._nixl.get_handshake_metadata())

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshakes]) -> None:
        self._ours.set_xfer_handshake_metadata_pp_aware({rank: each.ours for rank, each in metadata.items()})
        self._nixl.set_xfer_handshake_metadata_pp_aware(
            {rank: each.nixl for rank, each in metadata.items() if each.nixl}
        )

    def on_new_request(self, request: Any) -> None:
        try:
            if (text := (request.sampling_params.extra_args or {}).get(FIELD)) is None:
                self._ours.on_new_request(request)
            elif self._decodes:
                self._take_to_decode(request, {FIELD: json.loads(text)})
            else:
                self._take_to_prefill(request, {FIELD: json.loads(text)})
        except Exception as error:
            self._ours._ledger.fail(request.request_id, repr(error))
            request.skip_reading_prefix_cache = False  # or vLLM would not wait for the load that is to fail
        self._nixl.on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        name = request.request_id
        if name in self._loaded_tokens and (reason := self._loss(request, num_computed_tokens)):
            del self._loaded_tokens[name]
            self._ours._ledger.fail(name, reason)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        self._leases.renew(time.time())
        return super().build_connector_meta(scheduler_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        name = request.request_id
        keeps_blocks, params = super().request_finished_all_groups(request, block_ids)
        self._leases.ends.pop(name, None)
        if self._loaded_tokens.pop(name, None) is not None:
            request.stop_reason = f"{protocol.RECEIPT}1"
        elif name in self._relayed:
            params = self._relayed.pop(name) | {handover.DECODER: params}
        elif params and str(request.stop_reason).startswith(protocol.RECEIPT):
            params |= {handover.PREFILLED: request.cache_salt, handover.LEASE_END: self._leases.grant(time.time())}
        return keeps_blocks, params

    def _loss(self, request: Any, cached_tokens: int) -> str | None:
        """Why a decode worker can no longer get a plan's entries."""
        if request.kv_transfer_params["do_remote_prefill"]:
            if not self._leases.holds(request.request_id, time.time()):
                return "the prefill worker's lease has run out, or the machines' clocks differ"
        elif cached_tokens < self._loaded_tokens[request.request_id]:  # NIXL fetches only once
            return "it was preempted, and a decode worker would compute the trimmed text"
        return None

    def _take_to_prefill(self, request: Any, message: dict[str, Any]) -> None:
        routed = request.kv_transfer_params or {}
        request.kv_transfer_params = message if "probe" in message[FIELD] else routed | message
        self._ours.on_new_request(request)
        request.max_tokens = request.sampling_params.max_tokens = 1

    def _take_to_decode(self, request: Any, message: dict[str, Any]) -> None:
        name, prefilled = request.request_id, request.kv_transfer_params or {}
        if "probe" in message[FIELD]:
            self._relayed[name] = {FIELD: prefilled[FIELD]} if FIELD in prefilled else {}
            request.kv_transfer_params = Probe().body()["kv_transfer_params"]
            self._ours.on_new_request(request)
            return
        plan, ledger = protocol.read_request(message), self._ours._ledger
        assert isinstance(plan, SegmentPlan)
        if reason := handover.objection(
            plan, ledger.handshake, request.prompt_token_ids, request.cache_salt, prefilled
        ):
            raise protocol.ProtocolError(reason)
        self._leases.ends[name] = float(prefilled[handover.LEASE_END])
        self._loaded_tokens[name] = plan.loaded_tokens
        room_tokens = ledger.handshake.window_tokens - request.num_prompt_tokens
        request.max_tokens = request.sampling_params.max_tokens = min(plan.max_tokens, room_tokens)


def _with_both(vllm_config: Any) -> Any:
    """As `MultiConnector` wants it. Ours is first, so that it can fail a request that NIXL would load."""
    given = vllm_config.kv_transfer_config
    if "connectors" in given.kv_connector_extra_config:
        return vllm_config
    if given.kv_role not in ("kv_producer", "kv_consumer"):
        raise ValueError("AKVSplitConnector needs the kv_role kv_producer to prefill, or kv_consumer to decode")
    extra = given.kv_connector_extra_config
    shared = {name: value for name, value in vars(given).items() if name != "engine_id"}
    nixl = shared | {"kv_connector": "NixlConnector", "kv_connector_module_path": None}
    ours = shared | {"kv_connector": "AKVConnector", "kv_connector_module_path": hooks.__name__, "kv_role": "kv_both"}
    if given.kv_role == "kv_consumer":
        ours["kv_connector_extra_config"] = {"store_bytes": _DECODER_STORE_BYTES}
    vllm_config = copy.copy(vllm_config)
    vllm_config.kv_transfer_config = replace(given, kv_connector_extra_config=extra | {"connectors": [ours, nixl]})
    return vllm_config
