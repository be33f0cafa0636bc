"""From a model's name or folder to an engine that has passed its checks."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from akv.system.cache import Cache, Spill, SpillFolder
from akv.system.engine import cuda, gpu, memory
from akv.system.engine.architecture import shape_of, window_of
from akv.system.engine.checkpoint import load_weights, read_config
from akv.system.engine.engine import Engine
from akv.system.engine.failures import explained
from akv.system.engine.identity import identity_of, weights_digest
from akv.system.engine.modules import Modules, use_native_linears
from akv.system.engine.probe import PROBE_TOKENS, Probe
from akv.system.engine.runner import Forward
from akv.system.engine.scheduler import Scheduler
from akv.system.kernels import BuildError, Library, NativeAttention, NativeDecoder, TorchAttention
from akv.system.kernels.layered import Entries, LayeredAttention, ModelShape
from akv.system.request import ModelError

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_SPILL_BYTES = 10 * 10**9


@dataclass(frozen=True, slots=True)
class _Keeping:
    """How the cache treats idle conversations."""

    drop_aware: bool = True
    folder: SpillFolder | None = None

    def digest(self, model: Any) -> str:
        """To be taken before the kernels take the model apart."""
        return weights_digest(model) if self.folder else ""

    def cache(self, capacity: int, storage: Entries, weights: str, quantize: str | None = None) -> Cache:
        spill = Spill(self.folder, identity_of(weights, quantize, storage.order), storage) if self.folder else None
        return Cache(capacity, drop_aware=self.drop_aware, spill=spill)


def load_engine(
    model: str,
    *,
    device: str = "auto",
    dtype: str = "bfloat16",
    quantize: str | None = None,
    kernels: str = "auto",
    cache_tokens: int | None = None,
    threads: int | None = None,
    stop_tokens: Iterable[int] = (),
    drop_aware_eviction: bool = True,
    spill_dir: Path | None = None,
    spill_bytes: int | None = None,
) -> Engine:
    """Raises `ModelError`.

    `device` is "cuda", "cpu", or "auto" for a GPU wherever one works. `kernels` is "native", "torch", or "auto" for the
    fastest that run.
    """
    if threads:
        torch.set_num_threads(threads)
    keeping = _Keeping(
        drop_aware_eviction, _spill_folder(spill_dir, spill_bytes or _SPILL_BYTES) if spill_dir else None
    )
    tries_gpu = _tries_gpu(device, kernels, quantize)
    config = read_config(model)
    with explained(f"cannot run {model} exactly"):
        window = window_of(config)

    if tries_gpu:
        loaded = load_weights(model, _DTYPES[dtype])
        try:
            with explained(f"cannot run {model} on the GPU"):
                return gpu_engine(loaded, cuda.Gpu(), kernels, cache_tokens, stop_tokens, keeping)
        except ModelError as error:
            if device == "cuda":
                raise ModelError(f"{str(error).rstrip('.')}. Try --device cpu.") from error
            logger.warning("Running on the CPU, since AKV %s", str(error))  # a string keeps no tensors alive
        del loaded
        cuda.release_memory()

    library = _load_kernels("native" if quantize else kernels, _DTYPES[dtype], quantize)
    free_bytes = memory.free_bytes()  # now, since weights that are only mapped would count as free
    loaded = load_weights(model, _DTYPES[dtype])
    with explained(f"cannot run {model} exactly"):
        shape, probe = shape_of(loaded, window), Probe(loaded, quantized=bool(quantize))
    capacity = _capacity(shape, _DTYPES[dtype], free_bytes - loaded.get_memory_footprint(), window, cache_tokens)
    with explained(f"cannot run {model} exactly"):
        weights = keeping.digest(loaded)
        forward, storage = make_forward(loaded, shape, max(capacity, PROBE_TOKENS), library)
        probe.check(forward)
    running = f"native kernels, {library.level}" if library else "torch kernels"
    running += f", {torch.get_num_threads()} threads; {dtype}" + (f", {quantize} weights" if quantize else "")
    return _engine(
        loaded, forward, Scheduler(keeping.cache(capacity, storage, weights, quantize)), stop_tokens, running
    )


def assemble(model: Any, library: Library | None = None, cache_tokens: int = 64) -> Engine:
    """On the CPU, from a Transformers model, which is of no other use afterwards. Raises `ModelError`."""
    shape, probe = shape_of(model, window_of(model.config)), Probe(model)
    forward, _ = make_forward(model, shape, cache_tokens, library)
    probe.check(forward)
    return _engine(model, forward, Scheduler(Cache(cache_tokens)), (), "")


def gpu_engine(
    model: Any,
    device: cuda.Gpu,
    kernels: str = "auto",
    cache_tokens: int | None = None,
    stop_tokens: Iterable[int] = (),
    keeping: _Keeping | None = None,
) -> Engine:
    """From a Transformers model, which is of no other use afterwards."""
    keeping = keeping or _Keeping()
    weights = keeping.digest(model)
    forward, storage, capacity, running = gpu.prepare(model, device, window_of(model.config), kernels, cache_tokens)
    scheduler = Scheduler(keeping.cache(capacity, storage, weights), chunk_tokens=gpu.CHUNK_TOKENS)
    return _engine(model, forward, scheduler, stop_tokens, f"{running}; {str(model.dtype).removeprefix('torch.')}")


def make_forward(model: Any, shape: ModelShape, capacity: int, library: Library | None) -> tuple[Forward, Entries]:
    """The fastest way to run a Transformers model with these kernels. The model is of no other use afterwards."""
    if library is None:
        plain = LayeredAttention(shape, lambda kind: TorchAttention(kind, capacity, model.dtype))
        return Modules(model, plain), plain.storage()
    attention = LayeredAttention(shape, lambda kind: NativeAttention(library, kind, capacity))
    if shape.is_plain and NativeDecoder.supports(model.config):
        return NativeDecoder(library, model, attention.kernels[0]), attention.storage()
    use_native_linears(model, library)
    return Modules(model, attention), attention.storage()


def _spill_folder(path: Path, limit_bytes: int) -> SpillFolder:
    try:
        return SpillFolder(path.expanduser().absolute(), limit_bytes)
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ModelError(f"cannot spill to {path}: {cause}. Choose another --spill-dir.") from error


def _tries_gpu(device: str, kernels: str, quantize: str | None) -> bool:
    cpu_only = f"--quantize {quantize}" if quantize else "--kernels native" if kernels == "native" else None
    if device != "cuda":
        return device == "auto" and not cpu_only and cuda.is_present()
    if cpu_only:
        raise ModelError(f"{cpu_only} runs only on the CPU, so it cannot go with --device cuda")
    if not cuda.is_present():
        cause = "finds no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
        raise ModelError(f"cannot use --device cuda: torch {torch.__version__} {cause}. Try --device cpu.")
    return True


def _engine(model: Any, forward: Forward, scheduler: Scheduler, stop_tokens: Iterable[int], running: str) -> Engine:
    window, ends = window_of(model.config), model.generation_config.eos_token_id
    return Engine(
        forward,
        scheduler,
        window,
        model.config.vocab_size,
        stop_tokens=frozenset([*stop_tokens, *([ends] if isinstance(ends, int) else ends or ())]),
        description=f"{running}; window {window:,}; cache {scheduler.cache.capacity:,} tokens",
    )


def _load_kernels(kernels: str, dtype: torch.dtype, quantize: str | None) -> Library | None:
    if kernels == "torch":
        return None
    try:
        return Library(dtype, torch.get_num_threads(), quantize=quantize)
    except BuildError as error:
        if kernels == "native":
            raise ModelError(f"cannot build the native kernels: {error}") from error
        hint = " On most CPUs it is faster with --dtype float32." if dtype == torch.bfloat16 else ""
        logger.warning("Cannot build the native kernels: %s. Running the slower torch version.%s", error, hint)
        return None


def _capacity(shape: ModelShape, dtype: torch.dtype, room_bytes: int, window: int, cache_tokens: int | None) -> int:
    fitting = room_bytes // shape.entry_bytes(dtype)
    if fitting < 2 * PROBE_TOKENS:
        raise ModelError("the model's weights leave no free memory for a cache")
    if cache_tokens and cache_tokens > fitting:
        raise ModelError(f"a cache of {cache_tokens:,} tokens does not fit in free memory, which holds {fitting:,}")
    return cache_tokens or min(16 * window, fitting // 2)
