# mypy: disable-error-code="import-not-found, misc"
"""What a vLLM worker asks of the connector: to examine the model once, and then to copy."""

from collections import deque
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention

from akv.system.cache.runs import Ints
from akv.system.cluster.connector import settings, sizing, survey
from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.messages import Findings, Losses, Orders
from akv.system.cluster.connector.pages import Pages
from akv.system.contract import ModelError

log = init_logger("vllm.akv")  # vLLM shows only the loggers under its own


class WorkerHooks(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_tokens: int = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        self._copier: Copier
        self._layers: dict[str, Any] = {}
        self._parents: survey.Parents = {}
        self._results = base.KVConnectorTransferResults()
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

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Saves come first, since a load of the same step may read them."""
        orders: Orders = self._get_connector_metadata()
        self._bad_blocks.append(set())
        for name, blocks, copy in orders.saves:
            try:
                self._copier.spoil(copy)
                if any(bad and bad.intersection(blocks) for bad in self._bad_blocks):
                    raise LookupError("it may have read the blocks of a load that failed")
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
                self._bad_blocks[-1].update(blocks[first : last + 1])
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
        return self._bad_blocks[-1]

    def build_connector_worker_meta(self) -> Losses | None:
        lost, self._lost = self._lost, []
        return Losses(lost) if lost else None

    @torch.inference_mode()
    def _prepare(self) -> Findings:
        config, model = self._vllm_config, self._vllm_config.model_config
        if reason := settings.option_refusal(config) or settings.refusal(model.hf_text_config.to_dict()):
            raise ModelError(reason)
        for name, layer in self._layers.items():
            if type(layer) is not Attention or layer.attn_type != "decoder":
                raise ModelError(f"{name} is a {type(layer).__name__}, and not plain causal attention")
        layers = {name: layer for name, layer in self._layers.items() if layer.kv_sharing_target_layer_name is None}
        if kinds := {str(layer.kv_cache.dtype) for layer in layers.values()} - {str(model.dtype)}:
            raise ModelError(f"keys in a cache of {kinds.pop()} cannot be turned exactly")

        rotations = survey.rotations_of(layers, self._parents, model.get_hidden_size(), model.max_model_len)
        pages = [Pages(layer, self._block_tokens) for layer in layers.values()]
        token_bytes = sum(each.token_bytes for each in pages)
        capacity_tokens = self._capacity_tokens(token_bytes, model.max_model_len)
        self._copier = Copier(list(zip(pages, rotations, strict=True)), self._block_tokens, capacity_tokens)
        windows = tuple(sorted({layer.sliding_window for layer in self._layers.values()} - {None}))
        weights = survey.weights_sample(layers.values(), self._parents)
        return Findings(None, capacity_tokens, token_bytes, windows, weights)

    def _capacity_tokens(self, token_bytes: int, window_tokens: int) -> int:
        parallel = self._vllm_config.parallel_config
        store_bytes = self._kv_transfer_config.get_from_extra_config("store_bytes", None)
        if store_bytes is None:
            tokens = sizing.default_tokens(
                window_tokens, token_bytes, sizing.room_of_a_worker(parallel.local_world_size)
            )
        elif type(store_bytes) is int and store_bytes >= 0:
            tokens = store_bytes // parallel.tensor_parallel_size // token_bytes
        else:
            raise ModelError(f"store_bytes must be a number of bytes, and is {store_bytes!r}")
        if not tokens:
            raise ModelError(f"its store has no room for one token, of {token_bytes} bytes on each rank")
        return tokens
