from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from transformers import GPT2Config

from akv.system.contract import ModelError
from akv.system.kernels import NativeDecoder, TorchAttention
from akv.system.kernels.native import layers
from akv.system.model.load import load_engine
from tests.support.families import FAMILIES, family_model
from tests.support.tiny import save_tiny_model


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_the_default_is_native_bfloat16(tiny_folder):
    engine = load_engine(str(tiny_folder), stop_tokens=[7])
    assert isinstance(engine.forward, NativeDecoder)
    assert "native kernels" in engine.description
    assert "bfloat16" in engine.description
    assert (engine.window, engine.stop_tokens) == (2048, {2, 7})


def test_int8_weights_go_with_a_float32_cache_too(tiny_folder):
    assert "float32, int8 weights" in load_engine(str(tiny_folder), dtype="float32", quantize="int8").description


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", r"no C\+\+ compiler"), ("false", "false failed")])
def test_without_a_working_compiler_it_says_so_and_runs_on_torch(tiny_folder, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    assert "torch kernels" in load_engine(str(tiny_folder)).description
    assert "Cannot build the native kernels" in caplog.text
    with pytest.raises(ModelError, match=cause):
        load_engine(str(tiny_folder), kernels="native")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 8}, "chunked_attention layers"),
        ({"model_type": "doge"}, "mask or keys of its own"),
        ({"model_type": "hunyuan_v1_dense"}, "layer 0 do not turn"),  # it scales each element after the turn
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "causal"),
    ],
)
def test_a_model_that_would_not_be_exact_is_refused_with_the_reason(tmp_path, settings, reason, dtype):
    with pytest.raises(ModelError, match=reason):
        load_engine(str(save_tiny_model(tmp_path, **settings)), dtype=dtype)


def test_learned_positions_are_refused_before_any_weights_are_read(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="RoPE"):
        load_engine(str(tmp_path))


def test_rotation_that_changes_with_length_is_capped_at_its_original_window(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
    save_tiny_model(tmp_path, rope_parameters=rope | {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8})
    assert load_engine(str(tmp_path)).window == 256


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_that_computes_something_else_is_caught(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(NativeDecoder, "supports", lambda _: True)
    with pytest.raises(ModelError, match="differs from Transformers"):
        load_engine(str(save_tiny_model(tmp_path, hidden_act="tanh")), dtype=dtype)


def test_missing_weights_are_not_made_up(tmp_path):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if "lm_head" not in name}, weights)
    with pytest.raises(ModelError, match="lack lm_head"):
        load_engine(str(tmp_path))


def test_a_cache_larger_than_memory_is_refused(tiny_folder):
    with pytest.raises(ModelError, match="free memory"):
        load_engine(str(tiny_folder), cache_tokens=10**13)


def test_the_default_cache_takes_half_of_what_the_weights_leave(tiny_folder, monkeypatch):
    weights_bytes, token_bytes = (tiny_folder / "model.safetensors").stat().st_size, 2 * 2 * 2 * 16 * 4
    memory = SimpleNamespace(available=weights_bytes + 1000 * token_bytes)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert load_engine(str(tiny_folder), dtype="float32").scheduler.cache.capacity == pytest.approx(500, abs=5)
    memory.available = weights_bytes // 2
    with pytest.raises(ModelError, match=r"does not fit.*--engine vllm"):
        load_engine(str(tiny_folder), dtype="float32")


def test_yarn_extends_the_window_by_its_factor(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
    assert load_engine(str(save_tiny_model(tmp_path, rope_parameters=rope))).window == 8192


def test_a_mistake_that_bfloat16_would_hide_is_caught_before_any_weights_are_read(tmp_path, monkeypatch):
    own = TorchAttention._attend
    monkeypatch.setattr(TorchAttention, "_attend", lambda *given: 1.02 * own(*given))
    family_model("minimax-m2").config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="differs from Transformers"):
        load_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "block"), [("granite 4", "shared_mlp"), ("qwen3 moe", "mlp"), ("qwen3.5", "linear_attn")]
)
def test_a_small_mistake_in_the_native_step_is_caught_before_any_weights_are_read(tmp_path, monkeypatch, family, block):
    assert isinstance(load_engine(str(save_tiny_model(tmp_path, **FAMILIES[family]))).forward, NativeDecoder)
    (tmp_path / "model.safetensors").unlink()
    own = layers.Packer.layer

    def layer(self, module):
        for name, parameter in module.named_parameters():
            if name.endswith(("output_linear.weight", "experts.down_proj", "dt_bias")):
                parameter.data = 1.05 * parameter
        return own(self, module)

    monkeypatch.setattr(layers.Packer, "layer", layer)
    with pytest.raises(ModelError, match=rf"differs from Transformers .* in model.layers.0.{block}"):
        load_engine(str(tmp_path))
