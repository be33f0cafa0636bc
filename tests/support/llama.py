"""A real llama-server on tiny models: $AKV_LLAMA_SERVER, or the one that `make llama-setup` installs, or the PATH's."""

import contextlib
import json
import os
import shutil
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from akv.prompt import Renderer
from akv.system.contract import Request, Sampling
from akv.system.llamacpp.engine import LlamaEngine
from akv.system.llamacpp.launch import launch
from tests.support.blindness import expect
from tests.support.exactness import reference
from tests.support.families import family_model
from tests.support.gguf_files import (
    CASES,
    EXPERTS,
    QWEN35,
    rope_tensors,
    settings_of,
    tensors_of,
    vocabulary,
    write_gguf,
)
from tests.support.tiny import tiny_tokenizer

TOLERANCE = 5e-3
EXACT = ("-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--fit", "off", "--no-warmup")  # later flags win
SLOW = pytest.mark.skipif(not os.environ.get("AKV_TEST_SLOW"), reason="slow: `make llama` runs it")
_Q4 = gguf.GGMLQuantizationType.Q4_0
_SHARED_EXPERT = {"expert_feed_forward_length": 16, "expert_shared_feed_forward_length": 16}
_CASES = CASES | {"qwen3.5 moe": ("qwen35moe", QWEN35 | EXPERTS | _SHARED_EXPERT, {})}
TOKEN_BYTES = Renderer(tiny_tokenizer()).vocabulary.token_bytes


def binary():
    installed = Path(__file__).parents[2] / ".llama/bin/llama-server"
    found = os.environ.get("AKV_LLAMA_SERVER") or shutil.which(installed) or shutil.which("llama-server")
    return str(found or pytest.skip("needs llama-server: run `make llama-setup`, or name one in AKV_LLAMA_SERVER"))


def tiny_gguf(folder, family="llama", *, is_quantised=False, part_tensors=0, **settings):
    """A model, and its file."""
    if family == "latent":
        model, architecture, in_file, tensors = _latent()
    else:
        architecture, in_file, published = _CASES[family]
        model = family_model(family, **published | settings)
        for weight in model.state_dict().values():  # so that the reference has the very weights of the file
            if is_quantised and _may_quantise(weight):
                weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), _Q4), _Q4))
        tensors = tensors_of(model, architecture) | rope_tensors(family, model)
        if is_quantised:
            tensors |= {
                n: (gguf.quantize(each.numpy(), _Q4), _Q4) for n, each in tensors.items() if _may_quantise(each)
            }
        size = in_file.get("attention.key_length", model.config.per_layer_config[0].head_dim)
        # What llama.cpp reads, and AKV's own loader does not.
        in_file = {"attention.value_length": size, "expert_feed_forward_length": 72} | in_file
        in_file |= {"expert_used_count": used} if (used := settings.get("num_experts_per_tok")) else {}
        in_file |= {"attention.value_length_swa": 16, "rope.dimension_count_swa": 16} if family == "gemma 4" else {}
    own = {f"{architecture}.{key}": value for key, value in in_file.items()}
    words = vocabulary() | {"tokenizer.ggml.merges": ["ÿ ÿ"]}  # it wants a merge, and no text has these bytes
    words["tokenizer.ggml.tokens"] = [token.replace("þ", "ÿÿ") for token in words["tokenizer.ggml.tokens"]]
    metadata = settings_of(model, architecture) | own | words
    return model, write_gguf(folder / "model.gguf", architecture, metadata, tensors, split_max_tensors=part_tensors)


def _may_quantise(weight):
    """What reads a hidden state of 64, but for routers and gates."""
    return weight.ndim > 1 and weight.shape[-1] == 64 and weight.shape[-2] >= 16


def _latent():
    model = family_model("deepseek-v3", first_k_dense_replace=2, rope_parameters={"rope_theta": 1e4})
    tensors = {}
    for name, tensor in tensors_of(model, "deepseek2").items():
        name = name.replace("self_attn.", "attn_").replace("a_with_mqa", "a_mqa").replace("layernorm", "norm")
        if "kv_b" in name:
            keys, values = tensor.view(4, 22, 16).split([12, 10], dim=1)
            tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        else:
            tensors[name] = tensor
    sizes = {"key_length": 24, "value_length": 16, "key_length_mla": 20, "value_length_mla": 10}
    attention = sizes | {"head_count_kv": 1, "q_lora_rank": 24, "kv_lora_rank": 16}
    others = {"rope.dimension_count": 8, "leading_dense_block_count": 2, "expert_feed_forward_length": 16}
    others |= {"expert_count": 4, "expert_used_count": 2, "expert_shared_count": 1}
    return model, "deepseek2", {f"attention.{key}": value for key, value in attention.items()} | others, tensors


@contextlib.contextmanager
def started(file, *flags, stop_tokens=(), **options):
    """An engine, with what it was made from as `launched`."""
    with (
        launch(file, [*EXACT, *flags], binary=binary(), **options) as launched,
        contextlib.closing(LlamaEngine(launched, stop_tokens, TOKEN_BYTES)) as engine,
    ):
        engine.launched = launched
        yield engine


def request(tokens, operations=(), *, salt="", guide=None, most=None, **sampling):
    sampling = {"temperature": 0, "max_tokens": 1, "ignore_eos": True, "top_logprobs": 20} | sampling
    return Request(tokens, tuple(operations), Sampling(**sampling), salt, guide, most_computed_tokens=most)


def error_of(model, request, updates, tolerance=TOLERANCE):
    """The largest among the log-probabilities that were reported, against `akv.reference`."""
    reply = tuple(update.token for update in updates[:-1])
    rows = expect(partial(reference, model, tuple(request.tokens), reply=reply), request.operations, tolerance)
    return max(
        abs(logprob - row[token].item())
        for update, row in zip(updates, rows, strict=True)
        for token, logprob in [(update.token, update.logprob), *update.top_logprobs]
    )


def in_16_bits(name, folder):
    """A published model of Llama's architecture, and its file."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    tokens, added = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), tokenizer.get_added_vocab()
    words = vocabulary() | {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1 + 2 * (token in added) for token in tokens],
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    tensors = {name: each.half() if each.ndim > 1 else each for name, each in tensors_of(model, "llama").items()}
    settings = {key: float(value) if "base" in key else value for key, value in settings_of(model, "llama").items()}
    return model, write_gguf(folder / "model.gguf", "llama", settings | words, tensors)
