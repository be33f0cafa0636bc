import logging
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from akv.system.contract import ModelError
from akv.system.kernels import Library, use_native_experts, use_native_linears
from akv.system.model.checks.verdict import check_model, to_text
from akv.system.model.load import load_engine
from akv.system.model.loading.files import read_config
from akv.system.model.loading.footprint import footprint_of
from tests.support.families import family_model
from tests.support.gguf_files import save_as_gguf
from tests.support.tiny import tiny_model

# No matrix needs padding at these sizes.
ROUND = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", ["llama 3", "qwen3 moe", "gpt-oss"])
def test_it_is_what_the_kernels_allocate_and_the_model_keeps(family, quantize, monkeypatch):
    library = Library(torch.bfloat16, 1, ["-DAKV_LANES=4"], quantize)  # with a dot product, weights would take less
    model = family_model(family, **ROUND).bfloat16()
    footprint = footprint_of(model.config, torch.bfloat16, quantize)
    assert footprint.parameters == model.num_parameters()
    assert footprint_of(model.config, torch.float32, native=False).weights_bytes == 4 * model.num_parameters()
    taken = [tensor.nbytes for name, tensor in model.named_parameters() if name.endswith(("proj.bias", "proj_bias"))]
    take = library.arena.take
    monkeypatch.setattr(library.arena, "take", lambda size_bytes: taken.append(size_bytes) or take(size_bytes))
    use_native_linears(model, library)
    use_native_experts(model, library)
    assert footprint.weights_bytes == sum(taken) + sum(tensor.nbytes for tensor in model.parameters())


def test_int8_needs_room_for_the_wide_weights_first_unless_they_can_stay_in_their_file():
    config = AutoConfig.for_model("llama", dtype="bfloat16")  # 7 billion parameters
    mapped = footprint_of(config, torch.bfloat16, "int8")
    config.quantization_config = {"quant_method": "gguf"}
    widened = footprint_of(config, torch.bfloat16, "int8")
    assert (
        widened.weights_bytes == mapped.weights_bytes < mapped.peak_bytes < 2 * mapped.parameters < widened.peak_bytes
    )


@pytest.mark.parametrize(("name", "billions"), [("gpt-oss-20b", 20.9), ("Qwen3-30B-A3B", 30.5), ("Llama-3.1-8B", 8.0)])
def test_published_configs_have_their_published_sizes(shared, name, billions):
    config = read_config(str(shared(f"data/configs/{name}")))
    assert round(footprint_of(config, torch.bfloat16).parameters / 1e9, 1) == billions


def test_a_model_that_will_not_fit_is_refused_before_any_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("akv.system.memory.free_bytes", lambda: 10**9)
    config = tiny_model().config
    config.update({"intermediate_size": 10**7, "quantization_config": {"quant_method": "fp8"}})
    config.save_pretrained(tmp_path)
    with pytest.raises(
        ModelError, match=r"take 5\.8 GB once widened from FP8.* 1\.0 GB of memory is free.*engine vllm"
    ):
        load_engine(str(tmp_path), device="cpu", kernels="torch")


def test_what_the_weights_take_is_said_before_they_are_read(tmp_path, caplog):
    tiny_model().config.save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "akv"), pytest.raises(ModelError, match=r"no file named model\.safetensors"):
        load_engine(str(tmp_path), device="cpu", kernels="torch")
    assert f"its weights take {2 * tiny_model().num_parameters() / 1000:.1f} kB" in caplog.text


@pytest.fixture
def large_gpu_on_a_small_host(monkeypatch):
    monkeypatch.setattr("akv.system.model.forward.cuda.is_present", lambda: True)
    monkeypatch.setattr("akv.system.model.forward.cuda.Gpu", lambda: SimpleNamespace(free_bytes=lambda: 80 * 10**9))
    monkeypatch.setattr("akv.system.memory.free_bytes", lambda: 10**9)


def large_config(folder, **settings):
    """Of 5.8 GB in bfloat16, with no weights beside it."""
    config = tiny_model().config
    config.update({"intermediate_size": 10**7, "dtype": torch.bfloat16} | settings)
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("device", ["cuda", "auto"])
@pytest.mark.parametrize(
    "stored",
    [{"quantization_config": {"quant_method": form}} for form in ("fp8", "mxfp4")] + [{"dtype": torch.float16}],
    ids=["fp8", "mxfp4", "float16"],
)
def test_weights_that_are_converted_on_their_way_to_a_gpu_must_fit_in_the_host(
    large_gpu_on_a_small_host, tmp_path, stored, device
):
    with pytest.raises(
        ModelError, match=r"6\.7 GB of host memory on their way to the GPU.* 1\.0 GB is free"
    ) as refusal:
        load_engine(large_config(tmp_path, **stored), device=device)
    assert "--device cpu" not in str(refusal.value)
    verdict = check_model(str(tmp_path))
    assert (verdict.device, verdict.fits) == ("cuda", False)
    assert "NO: its weights take 6.7 GB of host memory" in to_text(verdict)


def test_a_gguf_file_must_fit_in_the_host_too(large_gpu_on_a_small_host, tmp_path, monkeypatch):
    monkeypatch.setattr("akv.system.memory.free_bytes", lambda: 1000)
    with pytest.raises(ModelError, match="of host memory on their way to the GPU"):
        load_engine(save_as_gguf(tmp_path / "m.gguf", tiny_model()), device="cuda")


def test_weights_that_go_from_their_file_to_a_gpu_need_no_room_in_the_host(large_gpu_on_a_small_host, tmp_path):
    with pytest.raises(ModelError, match=r"no file named model\.safetensors"):
        load_engine(large_config(tmp_path), device="cuda")
    assert check_model(str(tmp_path)).fits
