"""The class that vLLM loads: once beside its scheduler, and once in each worker.

An exception that left a hook would stop vLLM, so whatever reads a request or touches a tensor is guarded, and fails
that request. The class does not declare `SupportsHMA`: vLLM then keeps every key of sliding-window layers, which a
reposition can bring back into the window.
"""

import hashlib
import json
import uuid
from dataclasses import dataclass, field
from typing import Any

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from akv import __version__
from akv.system.cache.runs import Ints
from akv.system.cluster import protocol
from akv.system.cluster.connector import settings, survey
from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.ledger import Copy, Ledger
from akv.system.cluster.connector.options import option_refusal
from akv.system.cluster.connector.pages import Pages
from akv.system.cluster.protocol import Handshake, Plan, Probe, ProtocolError
from akv.system.request import ModelError

log = init_logger("vllm.akv")  # vLLM shows only the loggers under its own


@dataclass
class Findings(base.KVConnectorHandshakeMetadata):
    """From each worker to the scheduler, at start."""

    refusal: str | None = None
    capacity_tokens: int = 0
    token_bytes: int = 0
    sliding_windows: tuple[int, ...] = ()
    weights: str = ""


@dataclass
class Orders(base.KVConnectorMetadata):
    """From the scheduler to each worker, with each step."""

    saves: list[tuple[str, list[int], Copy]] = field(default_factory=list)  # of finished requests, with their blocks
    loads: list[tuple[str, list[int], Copy]] = field(default_factory=list)
    failures: set[str] = field(default_factory=set)


@dataclass
class Losses(base.KVConnectorWorkerMetadata):
    """From each worker to the scheduler: the slots of saves that failed."""

    slots: list[Ints]

    def aggregate(self, other: "Losses") -> "Losses":
        return Losses(self.slots + other.slots)


class AKVConnector(base.KVConnectorBase_V1):
    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_tokens: int = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size

        # The scheduler's
        self._ledger: Ledger
        self._orders = Orders()
        self._probes: dict[str, Probe | ProtocolError] = {}
        self._prefilled_tokens: dict[str, int] = {}  # for each plan's receipt

        # A worker's
        self._copier: Copier
        self._layers: dict[str, Any] = {}
        self._parents: survey.Parents = {}
        self._results = base.KVConnectorTransferResults()
        self._bad_blocks: set[int] = set()
        self._lost: list[Ints] = []

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # Beside the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Findings]) -> None:
        handshake = self._handshake([metadata[rank] for rank in sorted(metadata)])
        self._ledger = Ledger(handshake)
        if handshake.refusal:
            log.error("AKV will fail every plan: %s", handshake.refusal)
        else:
            log.info("AKV stores up to %d tokens, of %d bytes each", handshake.store_tokens, handshake.token_bytes)
        if not vllm.__version__.startswith(settings.TESTED_VLLM):
            log.warning("AKV was tested with vLLM %s, and this is %s", settings.TESTED_VLLM, vllm.__version__)

    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params
        envelope = params.get(protocol.FIELD) if isinstance(params, dict) else None
        if envelope is None and not (request.cache_salt or "").startswith(protocol.SALT_PREFIX):
            return
        try:
            message = protocol.read_request(params)
            if isinstance(message, Plan):
                self._take_plan(request, message)
            elif (request.cache_salt or "").startswith(protocol.SALT_PREFIX):
                self._ledger.fail(request.request_id, "a probe has a plan's cache_salt")
            else:
                self._probes[request.request_id] = message
        except ProtocolError as error:
            if isinstance(envelope, dict) and "probe" in envelope and not request.cache_salt:
                self._probes[request.request_id] = error
            else:
                self._ledger.fail(request.request_id, str(error))
        except Exception as error:
            log.exception("AKV could not read request %s", request.request_id)
            self._ledger.fail(request.request_id, repr(error))
        if request.request_id in self._ledger.failures:
            request.skip_reading_prefix_cache = False  # or vLLM would not wait for the load that is to fail
            _limit_output(request, 1)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        name = request.request_id
        if name in self._ledger.failures:
            if self._kv_transfer_config.kv_load_failure_policy != "fail":
                return 0, False  # it would be tried for ever; it gets one token and no receipt
            # A load in the background that fails: vLLM computes nothing for the request, and caches none of its blocks.
            return min(self._block_tokens, request.num_tokens - num_computed_tokens), True
        if name not in self._prefilled_tokens:
            return 0, False
        if (stored_tokens := self._ledger.stored_tokens(name)) is None:
            return None, False
        if not request.num_preemptions:
            self._prefilled_tokens[name] = request.num_prompt_tokens - max(stored_tokens, num_computed_tokens)
        return max(stored_tokens - num_computed_tokens, 0), False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name = request.request_id
        if name in self._ledger.failures:
            log.warning("AKV fails request %s: %s", name, self._ledger.failures[name])
            if num_external_tokens:
                self._orders.failures.add(name)
        elif num_external_tokens:
            self._orders.loads.append((name, blocks.get_block_ids()[0], self._ledger.load(name, num_external_tokens)))

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if losses := connector_output.kv_connector_worker_meta:
            for slots in losses.slots:
                self._ledger.store.forget(slots)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Saving now, and not at each step, leaves decoding alone. vLLM keeps the blocks until the workers are done."""
        name = request.request_id
        try:
            if (probe := self._probes.pop(name, None)) is not None:
                if isinstance(probe, ProtocolError):
                    return False, protocol.error_params(str(probe))
                return False, self._ledger.report(probe).params()
            prefilled_tokens = self._prefilled_tokens.pop(name, None)
            computed = []
            if prefilled_tokens is not None and name not in self._ledger.failures:
                request.stop_reason = f"{protocol.RECEIPT}{prefilled_tokens}"
                if request.status != RequestStatus.FINISHED_ERROR:
                    sure_tokens = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
                    computed = request.all_token_ids[: min(sure_tokens, len(block_ids) * self._block_tokens)]
            if (save := self._ledger.finish(name, computed)) is not None:
                self._orders.saves.append((name, block_ids, save))
                return True, None
        except Exception:
            log.exception("AKV could not finish request %s", name)
        return False, None

    def reset_cache(self) -> bool:
        return self._ledger.clear()

    def _take_plan(self, request: Any, plan: Plan) -> None:
        name = request.request_id
        if request.skip_reading_prefix_cache or request.sampling_params.prompt_logprobs is not None:
            self._ledger.fail(name, "prompt_logprobs and echo would compute the trimmed text")
        elif request.lora_request or request.mm_features or request.prompt_embeds is not None or request.resumable:
            self._ledger.fail(name, "its prompt is more than a list of tokens")
        else:
            self._ledger.arrive(name, plan, request.prompt_token_ids, request.cache_salt)
            self._prefilled_tokens[name] = 0
            room_tokens = self._ledger.handshake.window_tokens - request.num_prompt_tokens
            _limit_output(request, min(plan.max_tokens, room_tokens))

    def _handshake(self, findings: list[Findings]) -> Handshake:
        model, parallel = self._vllm_config.model_config, self._vllm_config.parallel_config
        refusal = next((found.refusal for found in findings if found.refusal), None)
        try:
            config = protocol.config_digest(_config_file(model))
        except Exception as error:
            config, refusal = "", refusal or f"its config.json cannot be read: {error!r}"
        overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else model.hf_overrides.__qualname__
        identity = [config, overrides, str(model.dtype), model.quantization, findings[0].weights]
        return Handshake(
            refusal=refusal,
            replica=uuid.uuid4().hex,
            config=config,
            identity=hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:32],
            model=model.served_model_name,
            dtype=str(model.dtype).removeprefix("torch."),
            failure_policy=self._kv_transfer_config.kv_load_failure_policy,
            window_tokens=model.max_model_len,
            cache_tokens=(self._kv_cache_config.num_blocks - 1) * self._block_tokens,  # vLLM keeps one block empty
            store_tokens=min(found.capacity_tokens for found in findings),
            token_bytes=sum(found.token_bytes for found in findings),
            sliding_windows=findings[0].sliding_windows,
            tensor_parallel_size=parallel.tensor_parallel_size,
            data_parallel_size=parallel.data_parallel_size,
            akv_version=__version__,
            vllm_version=vllm.__version__,
        )

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        modules = self._vllm_config.compilation_config.static_forward_context
        self._layers = {name: modules.get(name) for name in sorted(kv_caches)}
        self._parents = survey.find_parents()

    def get_handshake_metadata(self) -> Findings:
        """vLLM asks once, after warming up and before any request."""
        try:
            with set_current_vllm_config(self._vllm_config), set_forward_context(None, self._vllm_config):
                return self._prepare()
        except ModelError as error:
            return Findings(str(error))
        except Exception as error:
            log.exception("AKV could not examine the model")
            return Findings(f"the connector could not examine the model: {error!r}")
        finally:
            self._parents = {}

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Saves come first, since a load of the same step may read them."""
        orders: Orders = self._get_connector_metadata()
        for name, blocks, copy in orders.saves:
            try:
                self._copier.save(blocks, copy)
            except Exception:
                log.exception("AKV could not save request %s", name)
                self._lost.append(copy.slots)
            self._results.finished_sending.add(name)
        for name, blocks, copy in orders.loads:
            try:
                self._copier.load(blocks, copy)
            except Exception:
                log.exception("AKV could not load request %s", name)
                first, last = copy.places[[0, -1]] // self._block_tokens
                self._bad_blocks.update(blocks[first : last + 1])
        self._results.finished_recving |= orders.failures
        self._results.failed_recving |= orders.failures

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results, self._results = self._results, base.KVConnectorTransferResults()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Losses | None:
        lost, self._lost = self._lost, []
        return Losses(lost) if lost else None

    @torch.inference_mode()
    def _prepare(self) -> Findings:
        config, model = self._vllm_config, self._vllm_config.model_config
        if reason := option_refusal(config) or settings.refusal(model.hf_text_config.to_dict()):
            raise ModelError(reason)
        for name, layer in self._layers.items():
            if type(layer) is not Attention or layer.attn_type != "decoder":
                raise ModelError(f"{name} is a {type(layer).__name__}, and not plain causal attention")
        layers = {name: layer for name, layer in self._layers.items() if layer.kv_sharing_target_layer_name is None}
        if kinds := {str(layer.kv_cache.dtype) for layer in layers.values()} - {str(model.dtype)}:
            raise ModelError(f"keys in a cache of {kinds.pop()} cannot be turned exactly")
        store_bytes = self._kv_transfer_config.get_from_extra_config("store_bytes", settings.DEFAULT_STORE_BYTES)
        if type(store_bytes) is not int or store_bytes < 0:
            raise ModelError(f"store_bytes must be a number of bytes, and is {store_bytes!r}")

        rotations = survey.rotations_of(layers, self._parents, model.get_hidden_size(), model.max_model_len)
        pages = [Pages(layer, self._block_tokens) for layer in layers.values()]
        rank_bytes = store_bytes // config.parallel_config.tensor_parallel_size
        copier = self._copier = Copier(list(zip(pages, rotations, strict=True)), self._block_tokens, rank_bytes)
        if not copier.capacity_tokens:
            raise ModelError(f"a store of {store_bytes} bytes has no room for one token")
        windows = tuple(sorted({layer.sliding_window for layer in self._layers.values()} - {None}))
        weights = survey.weights_sample(layers.values(), self._parents)
        return Findings(None, copier.capacity_tokens, copier.token_bytes, windows, weights)


def _limit_output(request: Any, tokens: int) -> None:
    request.max_tokens = tokens
    if request.sampling_params is not None:
        request.sampling_params.max_tokens = tokens


def _config_file(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    return config
