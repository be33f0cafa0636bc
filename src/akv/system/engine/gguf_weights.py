"""A GGUF file's tensors, widened, under Transformers' names and in its layouts."""

import math
import re
from typing import Any

import gguf
import numpy as np
import torch

from akv.gguf import Header
from akv.system.engine.gguf_config import ROPE_TENSORS
from akv.system.request import ModelError

_CHUNK_VALUES = 1 << 20  # widening goes through float32, so it takes a few rows at a time
# By the end of its name, the tensors in a layer that make up a parameter, where the `gguf` package does not say.
_STORED_IN = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    "mlp.gate.weight": ("ffn_gate_inp.weight",),
    "mlp.e_score_correction_bias": ("exp_probs_b.bias",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
}


def widened_tensors(header: Header, skeleton: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """`skeleton` is the model on the meta device. What the file lacks is left out."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
    names = gguf.get_tensor_name_map(architecture, skeleton.config.num_hidden_layers)
    sources = {name: _stored_in(name, names, header) for name in skeleton.state_dict()}
    sources = {name: stored for name, stored in sources.items() if all(each in header.tensors for each in stored)}
    unused = header.tensors.keys() - {*ROPE_TENSORS, *(each for stored in sources.values() for each in stored)}
    # Gemma 4's checkpoints have keys and values for the layers that use another layer's.
    own_kv_layers = skeleton.config.num_hidden_layers - getattr(skeleton.config, "num_kv_shared_layers", 0)
    unused = {
        name for name in unused if not (kv := re.match(r"blk\.(\d+)\.attn_[kv]", name)) or int(kv[1]) < own_kv_layers
    }
    if unused:
        raise ModelError(f"it has a tensor {min(unused)}, for which a {skeleton.config.model_type} model has no place")
    tensors = {}
    for name, stored in sources.items():
        # Norms may have one added to them, which must come off before they are rounded.
        parts = [_widen(header, each, torch.float32 if "norm" in name else dtype) for each in stored]
        tensor = _rearrange(name, parts, header.architecture, skeleton.config)
        tensors[name] = tensor.contiguous()
    return tensors


def _stored_in(name: str, names: gguf.TensorNameMap, header: Header) -> tuple[str, ...]:
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
        if (fused := f"blk.{layer[1]}.ffn_gate_up_exps.weight") in header.tensors and name.endswith("gate_up_proj"):
            return (fused,)
        for ending, stored in _STORED_IN.items():
            if name.endswith(ending):
                return tuple(f"blk.{layer[1]}.{each}" for each in stored)
    suffixed = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
    return (names.get_name(suffixed, try_suffixes=(".weight", ".bias")) or name,)


def _rearrange(name: str, parts: list[torch.Tensor], architecture: str, config: Any) -> torch.Tensor:
    """Undoes what llama.cpp's converter did."""
    tensor = parts[0]
    if architecture == "gpt-oss" and ".experts." in name:  # gates alternate with values, and inputs come first
        tensor = torch.stack(parts, dim=2).flatten(1, 2)
        return tensor if name.endswith("_bias") else tensor.mT
    if len(parts) > 1:
        return torch.cat(parts, dim=1)
    if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", name):  # rotary pairs are side by side
        return tensor.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma2", "gemma3") and name.endswith("norm.weight"):
        return tensor - 1
    return tensor[None] if name.endswith("shared_expert_gate.weight") and tensor.ndim == 1 else tensor


def _widen(header: Header, name: str, dtype: torch.dtype) -> torch.Tensor:
    tensor = header.tensors[name]
    if tensor.ggml_type not in gguf.GGML_QUANT_SIZES:
        raise ModelError(f"its {name} is of ggml type {tensor.ggml_type}, which the gguf package does not know")
    kind = gguf.GGMLQuantizationType(tensor.ggml_type)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    columns = tensor.shape[-1]
    widened = torch.empty(math.prod(tensor.shape[:-1]), columns, dtype=dtype)
    with header.source.open(tensor.part) as file:
        file.seek(tensor.offset_bytes)
        for rows in widened.split(max(1, _CHUNK_VALUES // columns)):
            stored = np.empty((len(rows), columns // block_values * block_bytes), np.uint8)
            if file.readinto(stored) < stored.nbytes:  # type: ignore[attr-defined]
                raise ModelError(f"it is cut short, in {name}. Download it again.")
            rows.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
    return widened.view(tensor.shape)
