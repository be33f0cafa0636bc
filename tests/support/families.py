"""Settings for a tiny model of each family, which keep whatever is particular about its attention."""

from tests.support.tiny import tiny_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "first_k_dense_replace": 1,
    **ROUTED,
}
RECURRENT = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SECTIONS = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to show the scale of what is normalised
}

ATTENTION = {
    "llama": {},
    "llama 3": {
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", "sliding_window": 6},
    "qwen2": {"model_type": "qwen2", "rope_parameters": YARN},
    "qwen2 moe": {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 16, **EXPERTS},
    "qwen3": {"model_type": "qwen3"},
    "qwen3 moe": {"model_type": "qwen3_moe", **EXPERTS},
    "granite 4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["full_attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 6,
        **MULTIPLIERS,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
        **MIXED,
    },
    "minimax-m2": {
        "model_type": "minimax_m2",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    },
    "gemma 2": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12, **MIXED},
    "gemma 3": {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 12,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
        **MIXED,
    },
    "gemma 4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "sliding_window": 6,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 8,
    },
    "phi-3": {
        "model_type": "phi3",
        "sliding_window": 9,
        "original_max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 1024,
            "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 3.0],
            "long_factor": [4.0] * 6,
        },
        "hidden_size": 64,
    },
    "glm-4": {"model_type": "glm4"},
    "glm-4 moe": {"model_type": "glm4_moe", "use_qk_norm": True, **ROUTED},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0]},
    "deepseek-v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}

HYBRID = {
    "qwen3-next": {"model_type": "qwen3_next", "shared_expert_intermediate_size": 16, **EXPERTS, **RECURRENT},
    "qwen3.5": {"model_type": "qwen3_5_text", "rope_parameters": SECTIONS, **RECURRENT},
    "qwen3.5 moe": {
        "model_type": "qwen3_5_moe_text",
        "rope_parameters": SECTIONS,
        "shared_expert_intermediate_size": 16,
        **EXPERTS,
        **RECURRENT,
    },
}

FAMILIES = ATTENTION | HYBRID


def family_model(name, **settings):
    return tiny_model(**FAMILIES[name] | settings)
