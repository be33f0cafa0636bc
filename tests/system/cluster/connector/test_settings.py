import pytest

from akv.system.cluster.connector.settings import refusal, window_limit
from tests.families import FAMILIES, HYBRID


@pytest.mark.parametrize("name", ["llama 3", "qwen2", "gpt-oss", "mistral", "glm-4"])
def test_rotary_models_are_let_through(name):
    config = FAMILIES[name]
    assert (refusal(config), window_limit(config)) == (None, None)


@pytest.mark.parametrize("name", HYBRID)
def test_hybrids_are_refused_inside_a_multimodal_config_too(name):
    assert "not attention" in refusal({"text_config": FAMILIES[name]})


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"kv_lora_rank": 512}, "MLA"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"attention_chunk_size": 8192}, "chunks"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic NTK"),
        ({"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "dynamic NTK"),
    ],
)
def test_other_schemes_are_refused_with_the_reason(config, reason):
    assert reason in refusal(config)


def test_longrope_is_limited_to_its_original_window():
    assert window_limit(FAMILIES["phi-3"]) == 1024
    assert window_limit({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}) == 4096
