"""Writes a Transformers model as llama.cpp's converter would. The names and layouts are spelled out here."""

import json
import re

import gguf
import numpy as np
import torch

from tests.support.tiny import CONTROL_TOKENS, TEMPLATE, tiny_tokenizer

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w+)_proj": r"attn_\1",
    r"self_attn.(\w)_norm": r"attn_\1_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    r"mlp.(gate|router)\.": "ffn_gate_inp.",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp.experts.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp.shared_expert.(\w+)_proj": r"ffn_\1_shexp",
    "mlp.gate_up_proj": "ffn_up",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    r"linear_attn.(conv1d|norm|out)(_proj)?": r"ssm_\1",
}


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
SLIDING = {"attention.sliding_window": 6}
QWEN35 = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 8,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 32,
}
# For each family: its architecture, what only its files say, and the settings that its published models all have.
CASES = {
    "llama": ("llama", {}, {}),
    "llama 3": ("llama", {}, {}),
    "mistral": ("llama", SLIDING, {}),
    "qwen2": ("qwen2", YARN, {}),
    "qwen3": ("qwen3", {}, {}),
    "qwen3 moe": ("qwen3moe", EXPERTS | {"expert_feed_forward_length": 16}, {"norm_topk_prob": True}),
    "gpt-oss": ("gpt-oss", YARN | EXPERTS | SLIDING, {}),
    "minimax-m2": ("minimax-m2", EXPERTS | {"rope.dimension_count": 8}, {}),
    "gemma 2": ("gemma2", SLIDING | {"attn_logit_softcapping": 2.0}, {"query_pre_attn_scalar": 16}),
    "gemma 3": (
        "gemma3",
        SLIDING | {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0, "rope.freq_base_swa": 100.0},
        {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    ),
    "gemma 4": (
        "gemma4",
        SLIDING
        | {
            "attention.sliding_window_pattern": [True, False] * 2,
            "attention.head_count_kv": [2, 1] * 2,
            "attention.key_length": 32,
            "attention.key_length_swa": 16,
            "attention.shared_kv_layers": 2,
            "embedding_length_per_layer_input": 0,
        },
        {"hidden_size_per_layer_input": 0},
    ),
    "phi-3": (
        "phi3",
        {"attention.sliding_window": 9, "rope.dimension_count": 12, "rope.scaling.original_context_length": 1024},
        {},
    ),
    "smollm3": ("smollm3", {}, {"num_hidden_layers": 4, "no_rope_layers": None}),
    "qwen3.5": ("qwen35", QWEN35, {}),
}


def rope_tensors(family, model):
    if family == "llama 3":
        return {"rope_freqs.weight": 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq}
    if family == "gemma 4":
        return {"rope_freqs.weight": torch.tensor([1.0] * 4 + [1e30] * 12)}
    if family == "phi-3":
        rope = model.config.rope_parameters
        return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    return {}


def tensors_of(model, architecture):
    config, tensors = model.config, {}
    normed_after = architecture.startswith(("gemma", "gpt-oss", "qwen35"))
    names = NAMES | {"post_attention_layernorm": "post_attention_norm" if normed_after else "ffn_norm"}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for ours, theirs in names.items():
            name = re.sub(ours, theirs, name)
        if architecture in ("llama", "smollm3") and re.search(r"attn_[qk]\.", name):
            size = config.head_dim
            tensor = tensor[[row - row % size + row % 2 * size // 2 + row % size // 2 for row in range(len(tensor))]]
        if architecture.startswith(("gemma2", "gemma3", "qwen35")) and "norm" in name and "ssm" not in name:
            tensor = tensor + 1
        if architecture == "gpt-oss" and name.endswith("exps.weight"):
            tensor = tensor.mT
        if "gate_up_exps" in name:
            halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=1)
            tensors |= {name.replace("gate_up", kind): half for kind, half in zip(("gate", "up"), halves, strict=True)}
        elif re.search("ssm_(?!norm)|attn_qkv|attn_gate", name) and architecture.startswith("qwen35"):
            tensors[name] = dealt_out(name, tensor, config)
        else:
            tensors[name] = tensor
    return tensors


def dealt_out(name, tensor, config):
    """Each key head's first value head, then each one's second."""
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    order = sorted(range(heads), key=lambda head: head % (heads // config.linear_num_key_heads))
    values = [head * size + element for head in order for element in range(size)]
    if "ssm_out" in name:
        return tensor[:, values]
    if len(tensor) == heads:
        return -tensor[order].exp() if name.endswith("ssm_a") else tensor[order]
    first = len(tensor) - len(values)
    return tensor[[*range(first), *(first + row for row in values)]].squeeze()


def settings_of(model, architecture):
    config = model.config.per_layer_config[0]
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"],
    }
    return {f"{architecture}.{key}": value for key, value in settings.items()}


def vocabulary():
    spelled = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]["vocab"]
    tokens = sorted(spelled, key=spelled.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in CONTROL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def write_gguf(path, architecture, metadata, tensors=None, **options):
    """A tensor is a torch tensor, or a pair of bytes and their ggml type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        is_count = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        content, kind = (tensor.numpy(), None) if torch.is_tensor(tensor) else tensor
        writer.add_tensor(name, np.ascontiguousarray(content), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def save_as_gguf(path, model, architecture="llama", settings=None, tensors=None, **options):
    more = {f"{architecture}.{key}": value for key, value in (settings or {}).items()}
    metadata = settings_of(model, architecture) | more | vocabulary()
    return write_gguf(path, architecture, metadata, tensors_of(model, architecture) | (tensors or {}), **options)
