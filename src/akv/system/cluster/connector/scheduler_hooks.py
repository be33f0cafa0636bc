# mypy: disable-error-code="import-not-found, misc"
"""What vLLM's scheduler asks of the connector, put to the ledger."""

import hashlib
import json
import uuid
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec, replace_as
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from akv import __version__
from akv.system.cluster import protocol
from akv.system.cluster.connector import settings
from akv.system.cluster.connector.courier import Order
from akv.system.cluster.connector.ledger import Ledger
from akv.system.cluster.connector.messages import Findings, Orders, attention_groups
from akv.system.cluster.protocol import Handshake, Probe, ProtocolError, SegmentPlan

log = init_logger("vllm.akv")  # vLLM shows only the loggers under its own


class SchedulerHooks(base.KVConnectorBase_V1, base.SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._is_hybrid: bool = kv_cache_config.has_mamba_layers
        self._group = next(iter(attention_groups(kv_cache_config)), 0)
        if role == base.KVConnectorRole.SCHEDULER and len(kv_cache_config.kv_cache_groups) == 1:
            _keep_all_blocks(kv_cache_config, vllm_config.model_config.max_model_len)
        self._block_tokens: int = kv_cache_config.kv_cache_groups[self._group].kv_cache_spec.block_size
        self._ledger: Ledger
        self._orders = Orders()
        self._probes: dict[str, Probe | ProtocolError] = {}
        self._prefilled_tokens: dict[str, int] = {}  # for each plan's receipt
        self._loading: set[str] = set()  # in the background, or about to
        self._has_ordered_tail = False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Has all layers share one table of blocks, unless some are recurrent. Any layout will do.

        No other hook sees the model before vLLM groups its layers. Without `SupportsHMA`, no hybrid would start.
        """
        model = vllm_config.model_config
        if not model.is_hybrid and not settings.refusal(model.hf_text_config.to_dict()):
            vllm_config.scheduler_config.disable_hybrid_kv_cache_manager = True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """vLLM's own entries are of use where it has no state to go with them, since the store has one."""
        return self._is_hybrid and not self._ledger.handshake.refusal

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Findings]) -> None:
        handshake = self._handshake([metadata[rank] for rank in sorted(metadata)])
        self._ledger = Ledger(handshake)
        if handshake.refusal:
            log.error("AKV will fail every plan: %s", handshake.refusal)
        else:
            log.info("AKV stores up to %s", handshake.store_size)
        if not vllm.__version__.startswith(settings.TESTED_VLLM):
            log.warning("AKV was tested with vLLM %s, and this is %s", settings.TESTED_VLLM, vllm.__version__)

    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params
        envelope = params.get(protocol.FIELD) if isinstance(params, dict) else None
        if envelope is None and not (request.cache_salt or "").startswith(protocol.SALT_PREFIX):
            return
        try:
            message = protocol.read_request(params)
            if isinstance(message, SegmentPlan):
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
        if self._is_hybrid and 0 < stored_tokens <= num_computed_tokens and self._shorten_hit(request, stored_tokens):
            return None, False
        if not request.num_preemptions:
            self._prefilled_tokens[name] = request.num_prompt_tokens - max(stored_tokens, num_computed_tokens)
        tokens = max(stored_tokens - num_computed_tokens, 0)
        # vLLM caches only whole blocks. Waiting a step for the rest of the last one would cost more than copying it.
        if tokens and (self._is_hybrid or tokens >= self._block_tokens or self._ledger.awaits_save(name, tokens)):
            self._loading.add(name)
        else:
            self._loading.discard(name)
        return tokens, name in self._loading

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name = request.request_id
        if name in self._ledger.failures:
            log.warning("AKV fails request %s: %s", name, self._ledger.failures[name])
            if num_external_tokens:
                self._orders.failures.add(name)
        elif num_external_tokens:
            orders = self._orders.loads if name in self._loading else self._orders.tails
            self._has_ordered_tail |= name not in self._loading
            orders.append(Order(name, blocks.get_block_ids(), self._ledger.load(name, num_external_tokens)))

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def has_pending_block_frees(self) -> bool:
        return self._ledger.is_saving

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.invalid_block_ids and self._has_ordered_tail:  # or it was NIXL's, which caches nothing
            # vLLM uncaches what followed from a failed load only if its request has not been aborted meanwhile.
            self._kv_cache_manager.evict_blocks(set(range(self._kv_cache_config.num_blocks)))
        if losses := connector_output.kv_connector_worker_meta:
            for slots in losses.slots:
                self._ledger.store.forget(slots)
        for name in connector_output.finished_sending or ():
            self._ledger.saved(name)
        self._loading.difference_update(connector_output.finished_recving or ())

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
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
                if request.status != RequestStatus.FINISHED_ERROR and name not in self._loading:
                    computed = request.all_token_ids[: self._computed_tokens(request, len(block_ids[self._group]))]
            self._loading.discard(name)
            if (save := self._ledger.finish(name, computed)) is not None:
                self._orders.saves.append(Order(name, block_ids, save))
                return True, None
        except Exception:
            log.exception("AKV could not finish request %s", name)
        return False, None

    def reset_cache(self) -> bool:
        return self._ledger.clear()

    def _take_plan(self, request: Any, plan: SegmentPlan) -> None:
        name = request.request_id
        if request.skip_reading_prefix_cache or request.sampling_params.prompt_logprobs is not None:
            self._ledger.fail(name, "prompt_logprobs and echo would compute the trimmed text")
        elif request.lora_request or request.mm_features or request.prompt_embeds is not None or request.resumable:
            self._ledger.fail(name, "its prompt is more than a list of tokens")
        else:
            self._ledger.arrive(name, plan, request.prompt_token_ids, request.cache_salt)
            self._prefilled_tokens[name] = 0
            if name not in self._ledger.failures and request.block_hashes and not self._has_finer_hashes:
                # The salt changes with each operation, so name what is loaded by what it is: the blocks before the
                # first change are then found again. The last keeps its hash, from which vLLM derives those to come.
                names = plan.block_names(self._block_tokens)[:-1]
                request.block_hashes[: len(names)] = names
            room_tokens = self._ledger.handshake.window_tokens - request.num_prompt_tokens
            _limit_output(request, min(plan.max_tokens, room_tokens))

    @property
    def _has_finer_hashes(self) -> bool:
        return bool(self._kv_cache_manager.block_pool.hash_block_size != self._block_tokens)

    def _shorten_hit(self, request: Any, stored_tokens: int) -> bool:
        """Has vLLM forget the block where the store's state lies, if its own entries go further than its own states.

        With nothing left to load, it would fall back to its last state and compute trimmed text from there.
        """
        blocks, _, _, lacks_state = self._kv_cache_manager.get_computed_blocks_for_connector(request)
        if lacks_state:
            block = blocks.blocks[self._group][(stored_tokens - 1) // self._block_tokens]
            self._kv_cache_manager.evict_blocks({block.block_id})
        return bool(lacks_state)

    def _computed_tokens(self, request: Any, blocks: int) -> int:
        known_tokens: int = min(request.num_tokens, blocks * self._block_tokens)
        tokens: int = request.num_computed_tokens
        if self._is_hybrid:  # by the time of the save, its state has also seen the tokens in flight
            return tokens if tokens <= known_tokens else 0
        return min(max(tokens - int(request.num_in_flight_tokens), 0), known_tokens)

    def _handshake(self, findings: list[Findings]) -> Handshake:
        model, parallel = self._vllm_config.model_config, self._vllm_config.parallel_config
        refusal = next((found.refusal for found in findings if found.refusal), None)
        try:
            on_disk = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
            config = protocol.config_digest(on_disk)
        except Exception as error:
            config, refusal = "", refusal or f"its config.json cannot be read: {error!r}"
        windows = findings[0].sliding_windows
        refusal = refusal or settings.sliding_refusal(on_disk, model.hf_text_config.to_dict(), windows)
        if not refusal and _frees_blocks(self._kv_cache_manager, self._group, model.max_model_len):
            refusal = "vLLM frees the blocks of a running request, whose entries a reposition may need"
        overrides = getattr(model.hf_overrides, "__qualname__", model.hf_overrides)  # a dictionary or a function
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
            cache_tokens=_cache_tokens(self._kv_cache_config, self._block_tokens),
            store_tokens=min(found.capacity_tokens for found in findings),
            token_bytes=sum(found.token_bytes for found in findings),
            sliding_windows=windows,
            tensor_parallel_size=parallel.tensor_parallel_size,
            data_parallel_size=parallel.data_parallel_size,
            akv_version=__version__,
            vllm_version=vllm.__version__,
            checkpoint_tokens=max(found.checkpoint_tokens for found in findings),
            has_sinks=findings[0].has_sinks,
        )


def _limit_output(request: Any, tokens: int) -> None:
    request.max_tokens = tokens
    if request.sampling_params is not None:
        request.sampling_params.max_tokens = tokens


def _keep_all_blocks(kv_cache_config: Any, window_tokens: int) -> None:
    """Keeps vLLM from freeing the blocks that have left a sliding window, since a reposition brings them back.

    To be called on the scheduler's own copy of the config, before its cache manager is made from it.
    vLLM does the same by itself, but only for a model that has some layer without a window. The workers' layers keep
    their windows either way.
    """
    for group in kv_cache_config.kv_cache_groups:
        if type(spec := group.kv_cache_spec) is SlidingWindowSpec:
            group.kv_cache_spec = replace_as(spec, FullAttentionSpec, drop=("extra_retained_tokens",))
            # vLLM has checked only for room for a sliding window, and a request that cannot fit would wait for ever.
            if (tokens := _cache_tokens(kv_cache_config, spec.block_size)) < window_tokens:
                raise ValueError(
                    f"AKV keeps the entries outside a sliding window too, and vLLM's cache holds only {tokens} tokens: "
                    f"give vLLM --max-model-len {tokens}, or more memory"
                )


def _frees_blocks(kv_cache_manager: Any, group: int, window_tokens: int) -> bool:
    """Whether a running request could lose any, for whatever kind of attention."""
    return bool(kv_cache_manager.coordinator.single_type_managers[group].get_num_skipped_tokens(window_tokens))


def _cache_tokens(kv_cache_config: Any, block_tokens: int) -> int:
    """Less the null block, and two for each group of recurrent layers, whose state moves from one to the next."""
    state_groups = len(kv_cache_config.kv_cache_groups) - len(attention_groups(kv_cache_config))
    return int(kv_cache_config.num_blocks - 1 - 2 * state_groups) * block_tokens
