"""From a model's name or folder to an engine that has passed its checks."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from akv.system.cache import Cache
from akv.system.engine.architecture import PROBE_TOKENS, Probe, shape_of, window_of
from akv.system.engine.engine import Engine
from akv.system.engine.modules import Modules, use_native_linears
from akv.system.engine.request import ModelError
from akv.system.engine.runner import Forward
from akv.system.engine.scheduler import Scheduler
from akv.system.kernels import AttentionShape, BuildError, Library, NativeAttention, NativeDecoder, TorchAttention

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def load_engine(
    model: str,
    *,
    dtype: str = "bfloat16",
    kernels: str = "auto",
    cache_tokens: int | None = None,
    threads: int | None = None,
    stop_tokens: Iterable[int] = (),
) -> Engine:
    """`kernels` is "native", "torch", or "auto" for native wherever they compile. Raises `ModelError`."""
    if threads:
        torch.set_num_threads(threads)
    with _explained(f"cannot load {model}"):
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    with _explained(f"cannot run {model} exactly"):
        window = window_of(config)
    library = _load_kernels(kernels, _DTYPES[dtype])
    free_bytes = int(psutil.virtual_memory().available)  # now, since weights that are only mapped would count as free
    with _explained(f"cannot load {model}"):
        loaded = _load_weights(model, _DTYPES[dtype])
    with _explained(f"cannot run {model} exactly"):
        shape, probe = shape_of(loaded, window), Probe(loaded)
    capacity = _capacity(shape, _DTYPES[dtype], free_bytes - loaded.get_memory_footprint(), window, cache_tokens)
    with _explained(f"cannot run {model} exactly"):
        forward = make_forward(loaded, shape, max(capacity, PROBE_TOKENS), library)
        probe.check(forward)

    ends = loaded.generation_config.eos_token_id
    running = f"native kernels, {library.level}" if library else "torch kernels"
    sizes = f"window {window:,}; cache {capacity:,} tokens"
    return Engine(
        forward,
        Scheduler(Cache(capacity)),
        window,
        config.vocab_size,
        stop_tokens=frozenset([*stop_tokens, *([ends] if isinstance(ends, int) else ends or ())]),
        description=f"{running}, {torch.get_num_threads()} threads; {dtype}; {sizes}",
    )


def make_forward(model: Any, shape: AttentionShape, capacity: int, library: Library | None) -> Forward:
    """The fastest way to run a Transformers model with these kernels. The model is of no other use afterwards."""
    if library is None:
        return Modules(model, TorchAttention(shape, capacity, model.dtype))
    attention = NativeAttention(library, shape, capacity)
    if NativeDecoder.supports(model.config):
        return NativeDecoder(library, model, attention)
    use_native_linears(model, library)
    return Modules(model, attention)


def _load_kernels(kernels: str, dtype: torch.dtype) -> Library | None:
    if kernels == "torch":
        return None
    try:
        return Library(dtype, torch.get_num_threads())
    except BuildError as error:
        if kernels == "native":
            raise ModelError(f"cannot build the native kernels: {error}") from error
        hint = " On most CPUs it is faster with --dtype float32." if dtype == torch.bfloat16 else ""
        logger.warning("Cannot build the native kernels: %s. Running the slower torch version.%s", error, hint)
        return None


def _load_weights(model: str, dtype: torch.dtype) -> Any:
    loading: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    loaded, report = loading
    if report["missing_keys"]:  # Transformers has made them up at random
        raise ModelError(f"its weights lack {min(report['missing_keys'])}")
    return loaded


def _capacity(shape: AttentionShape, dtype: torch.dtype, room_bytes: int, window: int, cache_tokens: int | None) -> int:
    fitting = room_bytes // (2 * shape.layers * shape.kv_heads * shape.head_dim * dtype.itemsize)
    if fitting < 2 * PROBE_TOKENS:
        raise ModelError("the model's weights leave no free memory for a cache")
    if cache_tokens and cache_tokens > fitting:
        raise ModelError(f"a cache of {cache_tokens:,} tokens does not fit in free memory, which holds {fitting:,}")
    return cache_tokens or min(16 * window, fitting // 2)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Transformers and the models' own code fail in too many ways to list; the user gets one line of each."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"{what}: {(str(error).strip() or repr(error)).splitlines()[0]}") from error
