# mypy: disable-error-code="import-not-found, misc"
"""What a vLLM worker asks of the connector: to examine the model once, and then to copy."""

import inspect
from collections import deque
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.mamba.abstract import MambaBase

from akv.system.cache.runs import Ints
from akv.system.cluster.connector import settings, sizing, survey
from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.courier import Courier
from akv.system.cluster.connector.messages import Findings, Losses, Orders, attention_groups
from akv.system.cluster.connector.pages import LatentPages, Pages
from akv.system.cluster.connector.states import StateLayer, States
from akv.system.cluster.protocol import STATES_OF_A_PLAN
from akv.system.contract import ModelError

log = init_logger("vllm.akv")  # vLLM shows only the loggers under its own

_KNOWN_STATES = ("GDN_ATTN", "SHORT_CONV")  # the kinds of recurrent layer that have been judged against the reference


class WorkerHooks(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._courier: Courier | None = None  # unless the model is refused
        self._layers: dict[str, Any] = {}
        self._parents: survey.Parents = {}
        self._refused: set[str] = set()
        # Of failed loads, by step. The scheduler may be a step ahead, and order a save before it hears of one.
        self._bad_blocks: deque[set[int]] = deque([set()], maxlen=3)
        self._lost: list[Ints] = []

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

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Copies start here, to run beside this step: vLLM may not call `start_load_kv` until its end."""
        super().bind_connector_metadata(connector_metadata)
        self._bad_blocks.append(set())
        self._refused |= connector_metadata.failures
        if not self._courier:
            return
        for order in connector_metadata.saves:  # first, since a load of the same step may read them
            self._courier.save(order, any(bad and bad.intersection(order.blocks[0]) for bad in self._bad_blocks))
        for order in connector_metadata.loads:
            self._courier.load(order)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for order in self._get_connector_metadata().tails:
            if not self._courier or not self._courier.load_now(order):
                block_tokens = self._kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
                first, last = order.copy.places[[0, -1]] // block_tokens
                self._bad_blocks[-1].update(order.blocks[0][first : last + 1])

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        refused, self._refused = self._refused, set()
        results = base.KVConnectorTransferResults(finished_recving=set(refused), failed_recving=refused)
        for order, is_save, has_failed in self._courier.collect() if self._courier else ():
            (results.finished_sending if is_save else results.finished_recving).add(order.request)
            if has_failed and is_save:
                self._lost.append(order.copy.all_slots)
            elif has_failed:
                results.failed_recving.add(order.request)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._bad_blocks[-1]

    def build_connector_worker_meta(self) -> Losses | None:
        lost, self._lost = self._lost, []
        return Losses(lost) if lost else None

    def shutdown(self) -> None:
        if self._courier:
            self._courier.close()

    @torch.inference_mode()
    def _prepare(self) -> Findings:
        config, model = self._vllm_config, self._vllm_config.model_config
        if reason := settings.option_refusal(config) or settings.refusal(model.hf_text_config.to_dict()):
            raise ModelError(reason)
        attending = {name: layer for name, layer in self._layers.items() if _attends(name, layer)}
        layers = {n: each for n, each in attending.items() if not getattr(each, "kv_sharing_target_layer_name", None)}
        if kinds := {str(layer.kv_cache.dtype) for layer in layers.values()} - {str(model.dtype)}:
            raise ModelError(f"keys in a cache of {kinds.pop()} cannot be turned exactly")
        rotations = survey.rotations_of(layers, self._parents, model.get_hidden_size(), model.max_model_len)

        groups = self._kv_cache_config.kv_cache_groups
        group, *others = attention_groups(self._kv_cache_config)
        if others:
            remedy = "" if self._kv_cache_config.has_mamba_layers else ": give vLLM --disable-hybrid-kv-cache-manager"
            raise ModelError(f"vLLM keeps its attention layers in several tables of blocks{remedy}")
        block_tokens = groups[group].kv_cache_spec.block_size
        pages = [(LatentPages if type(each) is MLAAttention else Pages)(each, block_tokens) for each in layers.values()]
        states = States(
            [
                StateLayer(self._layers[name], number, each.kv_cache_spec.block_size)
                for number, each in enumerate(groups)
                for name in each.layer_names
                if number != group
            ]
        )
        token_bytes = sum(each.token_bytes for each in pages)
        state_tokens = -(-states.state_bytes // token_bytes)
        capacity_tokens = self._capacity_tokens(token_bytes, model.max_model_len + STATES_OF_A_PLAN * state_tokens)
        if capacity_tokens <= STATES_OF_A_PLAN * state_tokens:
            least_bytes = (STATES_OF_A_PLAN * state_tokens + 1) * token_bytes
            raise ModelError(f"its store has no room for one token, which needs {least_bytes} bytes on each rank")
        self._courier = Courier(Copier(list(zip(pages, rotations, strict=True)), capacity_tokens, group, states))
        windows = tuple(sorted({layer.sliding_window for layer in attending.values()} - {None}))
        weights = survey.weights_sample(layers.values(), self._parents)
        has_sinks = any(getattr(layer, "has_sink", False) for layer in attending.values())
        return Findings(None, capacity_tokens, token_bytes, state_tokens, windows, weights, has_sinks)

    def _capacity_tokens(self, token_bytes: int, window_tokens: int) -> int:
        parallel = self._vllm_config.parallel_config
        store_bytes = self._kv_transfer_config.get_from_extra_config("store_bytes", None)
        if store_bytes is None:
            return sizing.default_tokens(window_tokens, token_bytes, sizing.room_of_a_worker(parallel.local_world_size))
        if type(store_bytes) is not int or store_bytes < 0:
            raise ModelError(f"store_bytes must be a number of bytes, and is {store_bytes!r}")
        return int(store_bytes // parallel.tensor_parallel_size // token_bytes)


def _attends(name: str, layer: Any) -> bool:
    """Or else it is recurrent, and knows nothing of positions. Raises `ModelError` for any other layer."""
    if type(layer) is Attention and layer.attn_type == "decoder":
        return True
    if type(layer) is MLAAttention and not layer.use_sparse:
        return True
    is_known = isinstance(layer, MambaBase) and layer.mamba_type.name in _KNOWN_STATES
    if is_known and "positions" not in inspect.signature(layer.forward).parameters:
        return False
    raise ModelError(f"{name} is a {type(layer).__name__}, whose cache the connector does not know")
