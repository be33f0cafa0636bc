"""How much memory a model's weights will take, from its config alone."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from akv.system.contract import ModelError
from akv.system.kernels.native.linear import packs_natively
from akv.system.model.loading.files import skeleton, stored_as

logger = logging.getLogger(__name__)

IF_TOO_LARGE = "Use a smaller model, or --engine vllm or --engine llamacpp, which keep weights as they are stored."

_HEAP_BYTES = 32 << 20  # glibc holds on to smaller copies than this until the whole model is packed


@dataclass(frozen=True, slots=True)
class Footprint:
    parameters: int
    weights_bytes: int  # once the engine runs; a CPU with AVX-512 BF16 needs up to a quarter less
    peak_bytes: int  # while it loads
    converted_bytes: int  # of host memory, at its peak, for the tensors that cannot be used as they lie in their file


def footprint_of(config: Any, dtype: torch.dtype, quantize: str | None = None, *, native: bool = True) -> Footprint:
    """`native` is for the C++ kernels, which keep a packed copy of each matrix in place of the original."""
    model = skeleton(config)
    packed: set[torch.Tensor] = set()
    kept: set[torch.Tensor] = set()  # a tied embedding is in both
    for module in model.modules():
        packs = native and (type(module) is torch.nn.Linear or packs_natively(module))
        for name, tensor in module.named_parameters(recurse=False):
            (packed if packs and not name.endswith("bias") else kept).add(tensor)
    # A tensor that is stored as it is used stays in its file's pages, which the system can take back at any time.
    mapped = not stored_as(config) and config.dtype == dtype
    sizes, converted_sizes, weights_bytes, peak_bytes = [], [0], 0, 0
    for tensor in model.parameters():
        sizes.append(tensor.numel())
        wide_bytes = tensor.numel() * dtype.itemsize
        packed_bytes = _int8_bytes(tensor) if quantize else wide_bytes
        final_bytes = wide_bytes * (tensor in kept) + packed_bytes * (tensor in packed)
        weights_bytes += final_bytes
        stays_in_file = mapped and tensor.ndim < 3  # experts are copied, to be stacked
        if not stays_in_file:
            converted_sizes.append(tensor.numel())
        if tensor not in kept and wide_bytes < _HEAP_BYTES:
            peak_bytes += final_bytes + wide_bytes
        elif stays_in_file:
            peak_bytes += final_bytes
        else:
            peak_bytes += max(final_bytes, wide_bytes)
    # At either peak, one tensor is there twice.
    converted_bytes = (sum(converted_sizes) + max(converted_sizes)) * dtype.itemsize
    return Footprint(sum(sizes), weights_bytes, peak_bytes + max(sizes) * dtype.itemsize, converted_bytes)


def require_room(model: str, config: Any, footprint: Footprint, free_bytes: int, where: str = "memory") -> None:
    """Says what the weights will take, or refuses them."""
    widened = f" once widened from {form.upper()}" if (form := stored_as(config)) else ""
    takes = f"{size_text(footprint.weights_bytes)}{widened}"
    if footprint.peak_bytes > 1.1 * footprint.weights_bytes or footprint.weights_bytes <= free_bytes:
        takes += f", and {size_text(footprint.peak_bytes)} while they load"
    if footprint.peak_bytes > free_bytes:
        raise ModelError(
            f"{model} does not fit: its weights take {takes}, but {size_text(free_bytes)} of {where} is free. "
            + IF_TOO_LARGE
        )
    logger.info("Loading %s: its weights take %s; %s of %s is free", model, takes, size_text(free_bytes), where)


def host_shortage(footprint: Footprint, free_bytes: int) -> str | None:
    """Why the weights cannot reach a GPU: all are converted in the host before the first is moved."""
    if footprint.converted_bytes <= free_bytes:
        return None
    takes, free = size_text(footprint.converted_bytes), size_text(free_bytes)
    return f"its weights take {takes} of host memory on their way to the GPU, but {free} is free"


def size_text(size_bytes: int) -> str:
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:,.1f} {unit}"
    return f"{size_bytes} bytes"


def _int8_bytes(matrices: torch.Tensor) -> int:
    """Each run of 64 weights has a float32 scale."""
    return matrices.numel() * (64 + 4) // 64
