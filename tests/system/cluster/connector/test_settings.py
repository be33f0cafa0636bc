from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from akv.system.cluster.connector.settings import model_flags, option_refusal, refusal, sliding_refusal
from tests.support.families import FAMILIES, HYBRID, MIXED


@pytest.mark.parametrize("name", ["llama 3", "qwen2", "gpt-oss", "mistral", "glm-4", "deepseek-v3", *HYBRID])
def test_rotary_models_are_let_through(name):
    config = FAMILIES[name]
    assert (refusal(config), model_flags(config)) == (None, [])


@pytest.mark.parametrize(
    "config", [{"mamba_d_state": 16}, {"layer_types": ["linear_attention"]}, {"linear_attn_config": {"head_dim": 8}}]
)
def test_other_hybrids_are_refused_inside_a_multimodal_config_too(config):
    assert "not attention" in refusal({"text_config": config})


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"kv_lora_rank": 512, "index_topk": 2048}, "sparse attention"),
        ({"kv_lora_rank": 512, "llama_4_scaling": {"beta": 0.1}}, "scales its queries"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"attention_chunk_size": 8192}, "chunks"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic NTK"),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "dynamic NTK"),
    ],
)
def test_other_schemes_are_refused_with_the_reason(config, reason):
    assert reason in refusal(config)


def test_longrope_is_limited_to_its_original_window():
    assert model_flags(FAMILIES["phi-3"]) == ["--max-model-len=1024"]
    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    assert model_flags(config) == ["--max-model-len=4096"]


@pytest.mark.parametrize("model_type", ["cohere2", "cohere2_moe"])
def test_a_window_that_vllm_widens_is_narrowed_first_or_refused(model_type):
    config = {"model_type": model_type, **MIXED}
    assert model_flags(config) == ['--hf-overrides={"sliding_window": 5}']
    assert model_flags({"text_config": config}) == ['--hf-overrides={"text_config": {"sliding_window": 5}}']
    assert sliding_refusal(config, config | {"sliding_window": 5}, [6]) is None
    assert sliding_refusal(config, config, [7]).endswith("""is 6: give vLLM --hf-overrides '{"sliding_window": 5}'""")


def test_any_other_window_than_the_models_is_refused():
    assert sliding_refusal(MIXED, MIXED, [6]) is None
    assert sliding_refusal(MIXED, MIXED | {"sliding_window": 9}, [9]) is None  # the user's own override
    assert "window of 7, where the model's is 6" in sliding_refusal({}, MIXED, [7])
    assert "leaves out its sliding window" in sliding_refusal(MIXED, MIXED, [])


@pytest.mark.parametrize(
    ("dtype", "remedy"),
    [
        (torch.bfloat16, "give vLLM --kv-cache-dtype bfloat16"),
        (torch.float16, "give vLLM --kv-cache-dtype float16"),
        (torch.float32, "give vLLM --dtype bfloat16 --kv-cache-dtype bfloat16"),  # the flag takes no float32
    ],
)
def test_the_remedy_for_a_quantized_cache_holds_even_if_the_model_asked_for_it(dtype, remedy):
    transfer = SimpleNamespace(kv_load_failure_policy="fail", kv_connector="AKVConnector", kv_role="kv_both")
    config = Mock(kv_transfer_config=transfer, cache_config=Mock(cache_dtype="fp8"), model_config=Mock(dtype=dtype))
    assert remedy in option_refusal(config)
