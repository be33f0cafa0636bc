"""How vLLM must be started, and the models and settings with which the connector cannot be exact."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

TESTED_VLLM = "0.32.0"

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_WIDENED_BY_VLLM = ("cohere2", "cohere2_moe")  # their sliding window is one token wider there than in Transformers
_RECURRENT_LAYERS = {"linear_attention": "linear_key_head_dim", "conv": "conv_L_cache"}  # and the key of our kind
_OTHER_STATE_KEYS = ("mamba_d_state", "ssm_state_size", "state_size", "linear_attn_config")


def vllm_flags(store_bytes: int | None = None) -> list[str]:
    """`store_bytes` of host memory are taken by each data-parallel rank, and shared by its tensor-parallel ranks.

    With None, the connector sizes the store itself.
    """
    transfer = {
        "kv_connector": "AKVConnector",
        "kv_connector_module_path": "akv.system.cluster.connector.hooks",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {} if store_bytes is None else {"store_bytes": store_bytes},
    }
    # Without `--generation-config vllm`, a model's own sampling defaults would apply to what a request leaves out.
    return ["--kv-transfer-config", json.dumps(transfer), "--generation-config", "vllm"]


def refusal(config: Mapping[str, Any]) -> str | None:
    """Why a model cannot be exact on vLLM, as far as its config.json tells. The connector proves the rest at start."""
    config = config.get("text_config") or config
    others = set(config.get("layer_types") or config.get("layers_block_type") or ()) - _ATTENTION_LAYERS
    if config.get("attention_chunk_size") or "chunked_attention" in others:
        return "its attention is cut into chunks by position, which vLLM counts in entries"
    if config.get("index_topk"):
        return "its sparse attention keeps quantized keys for its indexer, which cannot be turned exactly"
    others -= {kind for kind, key in _RECURRENT_LAYERS.items() if config.get(key)}
    if others or any(config.get(key) for key in _OTHER_STATE_KEYS):
        return "it has layers that are not attention, of a kind whose state the connector does not know"
    if config.get("kv_lora_rank") and (config.get("llama_4_scaling") or _rope(config).get("llama_4_scaling_beta")):
        return "it scales its queries by their position"
    if config.get("alibi") or config.get("model_type") in ("bloom", "mpt"):
        return "it uses ALiBi, so its positions cannot be changed by turning keys"
    if "dynamic" in _rope_types(config):
        return "its rotary frequencies depend on the length (dynamic NTK)"
    return None


def model_flags(config: Mapping[str, Any]) -> list[str]:
    """What vLLM must be told to compute this config.json as Transformers does."""
    limit, overrides = _window_limit(config), _overrides(config)
    return [f"--max-model-len={limit}"] * bool(limit) + [f"--hf-overrides={json.dumps(overrides)}"] * bool(overrides)


def sliding_refusal(on_disk: Mapping[str, Any], in_use: Mapping[str, Any], windows: Sequence[int]) -> str | None:
    """Unless the `windows` of vLLM's layers are the model's own. `in_use` is its text config, after any overrides."""
    wanted, remedy = in_use.get("sliding_window"), ""
    if overrides := _overrides(on_disk):
        wanted = (on_disk.get("text_config") or on_disk)["sliding_window"]
        remedy = f": give vLLM --hf-overrides '{json.dumps(overrides)}'"
    if not wanted or not isinstance(wanted, int):
        return None
    if others := set(windows) - {wanted}:
        return f"vLLM gives it a sliding window of {min(others)}, where the model's is {wanted}{remedy}"
    if not windows and "sliding_attention" in (in_use.get("layer_types") or ()):
        return f"vLLM leaves out its sliding window of {wanted}"
    return None


def _overrides(config: Mapping[str, Any]) -> dict[str, Any]:
    if text := config.get("text_config"):
        return {"text_config": overrides} if (overrides := _overrides(text)) else {}
    if config.get("model_type") in _WIDENED_BY_VLLM and config.get("sliding_window"):
        return {"sliding_window": config["sliding_window"] - 1}
    return {}


def _window_limit(config: Mapping[str, Any]) -> int | None:
    """The most that `--max-model-len` may be: past it, vLLM gives every position the frequencies for long texts."""
    config = config.get("text_config") or config
    if not _rope_types(config) & {"longrope", "su"}:
        return None
    name = "original_max_position_embeddings"
    return int(config.get(name) or _rope(config)[name])


def _rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _rope_types(config: Mapping[str, Any]) -> set[str | None]:
    schemes = [scheme for scheme in _rope(config).values() if isinstance(scheme, Mapping)] or [_rope(config)]
    return {scheme.get("rope_type") or scheme.get("type") for scheme in schemes}


def option_refusal(config: Any) -> str | None:
    """Why the connector cannot be exact under a `VllmConfig`."""
    parallel, model = config.parallel_config, config.model_config
    dtype, cache_dtype = str(model.dtype).removeprefix("torch."), config.cache_config.cache_dtype
    if config.kv_transfer_config.kv_load_failure_policy != "fail":
        return "kv_load_failure_policy is not `fail`, so a miss would be answered from the trimmed text"
    if config.kv_transfer_config.kv_connector != "AKVConnector" or config.kv_transfer_config.kv_role != "kv_both":
        return "the connector must be the only one, with the kv_role `kv_both`"
    if cache_dtype not in ("auto", dtype):
        # Under `auto`, vLLM does what the model's config asks for. The flag takes no float32.
        flags = "--dtype bfloat16 --kv-cache-dtype bfloat16" if dtype == "float32" else f"--kv-cache-dtype {dtype}"
        return f"a flag or the model's config asks for keys in {cache_dtype}, which cannot be turned: give vLLM {flags}"
    if config.speculative_config and (config.speculative_config.method != "ngram" or model.is_hybrid):
        return "the connector stores no drafter's state, and takes only `ngram` drafts, on models that are not hybrids"
    if model.is_hybrid and (config.cache_config.use_replayssm or config.cache_config.prefix_match_unit):
        return "a recurrent state must be cached whole, by blocks: remove --use-replayssm and --prefix-match-unit"
    if config.lora_config is not None:
        return "LoRA adapters change the entries, and the store does not tell them apart"
    if parallel.pipeline_parallel_size > 1:
        return "pipeline parallelism is not supported: use tensor parallelism"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "context parallelism is not supported: use tensor parallelism"
    if model.runner_type != "generate" or model.is_diffusion:
        return "the model does not generate one token after another"
    if model.using_transformers_backend():
        return "vLLM runs it on Transformers' modules, in which the connector cannot prove what positions do"
    if model.logprobs_mode != "raw_logprobs":
        return "log-probabilities must be the model's own: remove --logprobs-mode"
    return None
