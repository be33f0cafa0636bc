"""Puts a model on the CPU's kernels."""

import logging
from typing import Any

import torch

from akv.system.contract import ModelError
from akv.system.embedded.loop import Forward, Loop
from akv.system.kernels import (
    BuildError,
    Library,
    NativeAttention,
    NativeDecoder,
    TorchAttention,
    use_native_experts,
    use_native_linears,
)
from akv.system.kernels.layered import LayeredAttention
from akv.system.model.assembly import Assembly, Options
from akv.system.model.checks.probe import PROBE_TOKENS
from akv.system.model.forward.modules import Modules

logger = logging.getLogger(__name__)

CHUNK_TOKENS = 256


def load_kernels(kernels: str, dtype: torch.dtype, quantize: str | None) -> Library | None:
    """None is for torch's."""
    if kernels == "torch" and not quantize:
        return None
    try:
        return Library(dtype, torch.get_num_threads(), quantize=quantize)
    except BuildError as error:
        if kernels == "native" or quantize:
            raise ModelError(f"cannot build the native kernels: {error}") from error
        hint = " On most CPUs it is faster with --dtype float32." if dtype == torch.bfloat16 else ""
        logger.warning("Cannot build the native kernels: %s. Running the slower torch version.%s", error, hint)
        return None


def cache_size(assembly: Assembly, room_bytes: int, wanted_tokens: int | None) -> int:
    fitting = assembly.tokens_in(room_bytes)
    if fitting < 2 * PROBE_TOKENS:
        raise ModelError("the model's weights leave no free memory for a cache")
    if wanted_tokens and wanted_tokens > fitting:
        raise ModelError(f"a cache of {wanted_tokens:,} tokens does not fit in free memory, which holds {fitting:,}")
    return wanted_tokens or min(assembly.ample_tokens, fitting // 2)


def cpu_engine(model: Any, assembly: Assembly, library: Library | None, cache_tokens: int) -> Loop:
    """The fastest way to run it with these kernels. The model is of no other use afterwards."""
    shape, slots = assembly.shape, assembly.slots_for(cache_tokens)
    attention = LayeredAttention[Any](
        shape,
        lambda kind: NativeAttention(library, kind, slots) if library else TorchAttention(kind, slots, model.dtype),
    )
    forward: Forward
    if library and shape.is_uniform and NativeDecoder.supports(model.config):
        forward = NativeDecoder(library, model, attention.kernels[0], shape.layers[0].order)
    else:
        if library:
            use_native_linears(model, library)
            use_native_experts(model, library)
        forward = Modules(model, attention)
    kernels = f"native kernels, {library.level}" if library else "torch kernels"
    return assembly.engine(
        forward, attention.storage(), cache_tokens, CHUNK_TOKENS, f"{kernels}, {torch.get_num_threads()} threads"
    )


def assemble(model: Any, library: Library | None = None, cache_tokens: int = 64) -> Loop:
    """Puts a Transformers model that is in memory through every check. Raises `ModelError`."""
    return cpu_engine(model, Assembly(model, Options()), library, cache_tokens)
