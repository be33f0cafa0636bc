"""A vLLM for each rotary scheme, each kind of parallelism and each refusal."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from akv.system.cache import Operation
from akv.system.cluster.connector.settings import model_flags, vllm_flags
from akv.system.cluster.protocol import served
from tests.support.families import FAMILIES, LATENT, MIXED
from tests.support.real_vllm import PLAIN_ROTARY
from tests.support.tiny import save_tiny_model, tiny_model
from tests.support.vllm_driver import SAMPLING, Driver, agent, text

SHAPE = {"head_dim": 32, "hidden_size": 128, "intermediate_size": 128}  # sizes that vLLM's CPU kernels take
LONGROPE = FAMILIES["phi-3"]["rope_parameters"] | {
    "short_factor": [1 + pair / 4 for pair in range(12)],
    "long_factor": [4.0] * 12,
}
YARN = FAMILIES["gpt-oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}
FP8_REMEDY = "--kv-cache-dtype bfloat16"
WIDE_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}  # the only sizes that the CPU kernel takes
WIDE_LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "moe_intermediate_size": 32, "initializer_range": 0.1}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # Transformers assumes it, and vLLM must be told
MODELS = {
    "deepseek-v3": WIDE_LATENT | ROUTING,  # latent attention under YaRN, and experts
    "glm-4 moe lite": LATENT | WIDE_LATENT | ROUTING | {"model_type": "glm4_moe_lite"},
    "cohere 2": {"model_type": "cohere2", "logit_scale": 1.0, **MIXED},  # a window that vLLM would widen
    "exaone 4": {"model_type": "exaone4", **MIXED},  # no positions on the layer without a window
    "glm-4": {},  # half of each head, in interleaved pairs
    "gemma 3": {},  # windows, and other frequencies on their layers
    "mistral": {"sliding_window": 200},  # a window of several blocks on every layer
    "phi-3": {"rope_parameters": LONGROPE},  # three quarters of each head, and a window on every layer
    "gpt-oss": {"rope_parameters": YARN},  # YaRN, windows, sinks and experts
}


@pytest.fixture
def serve_family(start_vllm, tmp_path):
    def start(name, *flags, **options):
        settings = FAMILIES.get(name, {}) | SHAPE | MODELS.get(name, {})
        server = start_vllm(save_tiny_model(tmp_path, **settings), "--max-model-len=1024", *flags, **options)
        return server, tiny_model(**settings)

    return start


def exercise(driver):
    assert driver.handshake.refusal is None
    list(agent(driver, "repositioned", turns=6))
    if max(driver.handshake.sliding_windows, default=0) < 100:  # or the agent's gaps would lie inside a window
        list(agent(driver, "with gaps", turns=6, reposition=False))
    # Far turns, and old entries brought back into any window, just before the tokens that are judged.
    tokens = text(900, 0)
    operations = [Operation(700, ((3, 400),)), Operation(898, ((410, 897),), reposition=True)]
    driver.ask(tokens, operations, max_tokens=12)
    print(f"worst difference: {driver.worst:.1e}")


def exercise_windows(driver):
    (window,) = driver.handshake.sliding_windows
    end = window + 34
    for kept in range(window - 3, window + 1):
        tokens, operations = text(end + 2, kept), [Operation(end, ((10, end - kept),))]
        if kept >= window - 1:
            driver.ask(tokens, operations, max_tokens=8)
        else:
            driver.restore(tokens, operations)
            assert driver.post(driver.plan(tokens, operations).body()).status_code == 500


@pytest.mark.parametrize("name", MODELS)
def test_each_rotary_scheme_agrees_with_the_reference(serve_family, name):
    flags = {"cohere 2": model_flags(MODELS["cohere 2"]), "glm-4 moe lite": [PLAIN_ROTARY]}
    server, model = serve_family(name, *flags.get(name, ()))
    with server as vllm:
        driver = Driver(vllm.url, model)
        exercise(driver)
        if getattr(model.config, "sliding_window", None):
            exercise_windows(driver)


def test_a_cache_with_room_for_a_sliding_window_alone_stops_the_start(serve_family):
    server, _ = serve_family("phi-3", "--block-size=32", "--num-gpu-blocks-override=21", "--max-num-batched-tokens=96")
    with pytest.raises(AssertionError, match="give vLLM --max-model-len 640"), server:
        pass


def test_tensor_parallelism_of_two_agrees_with_the_reference(serve_family):
    server, model = serve_family("qwen3", "--tensor-parallel-size=2")
    with server as vllm:
        driver = Driver(vllm.url, model)
        assert (driver.handshake.tensor_parallel_size, driver.handshake.token_bytes) == (2, 2 * 2 * 2 * 32 * 4)
        assert driver.post(driver.plan(text(9, 0), [Operation(8, ((0, 1),))]).body()).status_code == 500
        exercise(driver)


def test_a_compiled_model_with_llama_3s_scaling_agrees_with_the_reference(serve_family):
    server, model = serve_family("llama 3", "--no-enforce-eager", env={"TORCHDYNAMO_DISABLE": "0"})
    with server as vllm:
        exercise(Driver(vllm.url, model))
        assert "AOT compil" in vllm.log.read_text()  # whether saved now or loaded from an earlier run


def test_a_real_model_in_bfloat16_stays_within_its_rounding(start_vllm, smollm):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    story = "The key is under the red pot. " + "The garden is long and green. " * 20 + "Where is the key? The key is"
    tokens = AutoTokenizer.from_pretrained(smollm).encode(story)
    operations = [Operation(100, ((15, 90),), reposition=True), Operation(140, ((95, 130),))]
    with start_vllm(smollm, "--dtype=bfloat16") as vllm:
        driver = Driver(vllm.url, model, tolerance=0.25)
        assert (driver.handshake.refusal, driver.handshake.dtype) == (None, "bfloat16")
        driver.ask(tokens, operations)
        print(f"worst difference: {driver.worst:.1e}")


@pytest.fixture
def asks_for_fp8(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    config = json.loads((path := save_tiny_model(tmp_path, **SHAPE) / "config.json").read_text())
    asks = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scheme}
    path.write_text(json.dumps(config | {"quantization_config": asks}))
    return tmp_path


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's FP8 cache needs AVX-512")
def test_a_model_that_asks_for_an_fp8_cache_is_refused_with_a_remedy(start_vllm, asks_for_fp8):
    with start_vllm(asks_for_fp8, "--dtype=bfloat16") as vllm:
        assert Driver(vllm.url).handshake.refusal.endswith(f"give vLLM {FP8_REMEDY}")


def test_the_remedy_for_an_fp8_cache_works(start_vllm, asks_for_fp8):
    with start_vllm(asks_for_fp8, "--dtype=bfloat16", *FP8_REMEDY.split()) as vllm:
        assert Driver(vllm.url).handshake.refusal is None


@pytest.mark.parametrize(
    ("name", "flag", "reason"),
    [
        ("phi-3", "--max-model-len=2048", "set --max-model-len 1024"),
        ("llama", "--kv-transfer-config=" + vllm_flags()[1].replace('"fail"', '"recompute"'), "kv_load_failure_policy"),
        ("smollm3", "--model-impl=transformers", "Transformers' modules"),
        ("cohere 2", "--hf-overrides={}", "a sliding window of 7, where the model's is 6"),
    ],
    ids=["longrope", "recompute", "transformers", "widened window"],
)
def test_what_cannot_be_exact_is_refused_and_serves_no_plan(serve_family, name, flag, reason):
    server, _ = serve_family(name, flag)
    with server as vllm:
        driver = Driver(vllm.url)
        assert reason in driver.handshake.refusal
        response = driver.post(driver.plan(text(9, 0), max_tokens=5).body() | SAMPLING)
        assert response.status_code == 500 or not served(response.json()["choices"][0])
        assert driver.post({"prompt": [5, 6], "max_tokens": 2}).is_success
