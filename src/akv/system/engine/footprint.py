"""How much memory a model's weights will take, from its config alone."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from akv.system.engine.checkpoint import skeleton, stored_as
from akv.system.request import ModelError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Footprint:
    parameters: int
    weights_bytes: int  # once the engine runs
    peak_bytes: int  # while it loads


def footprint_of(config: Any, dtype: torch.dtype, quantize: str | None = None, *, native: bool = True) -> Footprint:
    """`native` is for the C++ kernels, which keep a packed copy of each linear layer in place of the original."""
    model = skeleton(config)
    # A tensor that is stored as it is used stays in its file's pages, which the system can take back at any time.
    mapped = not stored_as(config) and config.dtype == dtype
    linears = [module for module in model.modules() if type(module) is torch.nn.Linear] if native else []
    packed = [linear.weight for linear in linears]
    others = (module for module in model.modules() if not native or type(module) is not torch.nn.Linear)
    kept = {tensor for module in others for tensor in module.parameters(recurse=False)}
    kept_bytes = sum(tensor.numel() for tensor in kept) * dtype.itemsize
    weights_bytes = kept_bytes + sum(_packed_bytes(weight, dtype, quantize) for weight in packed)
    sizes = [tensor.numel() for tensor in model.parameters()]
    loaded_bytes = 0 if mapped else sum(sizes) * dtype.itemsize
    return Footprint(sum(sizes), weights_bytes, max(weights_bytes, loaded_bytes) + max(sizes) * dtype.itemsize)


def require_room(model: str, config: Any, footprint: Footprint, free_bytes: int, where: str = "memory") -> None:
    """Says what the weights will take, or refuses them."""
    widened = f" once widened from {form.upper()}" if (form := stored_as(config)) else ""
    takes = f"{size_text(footprint.weights_bytes)}{widened}"
    if footprint.peak_bytes > 1.1 * footprint.weights_bytes or footprint.weights_bytes <= free_bytes:
        takes += f", and {size_text(footprint.peak_bytes)} while they load"
    if footprint.peak_bytes > free_bytes:
        raise ModelError(
            f"{model} does not fit: its weights take {takes}, but {size_text(free_bytes)} of {where} is free. "
            "Use a smaller model, or --engine vllm, which runs on GPUs and keeps weights as they are stored."
        )
    logger.info("Loading %s: its weights take %s; %s of %s is free", model, takes, size_text(free_bytes), where)


def size_text(size_bytes: int) -> str:
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:,.1f} {unit}"
    return f"{size_bytes} bytes"


def _packed_bytes(weight: torch.Tensor, dtype: torch.dtype, quantize: str | None) -> int:
    outputs, inputs = weight.shape
    return outputs * -(-inputs // 64) * (64 + 4) if quantize else outputs * inputs * dtype.itemsize  # a scale for 64
