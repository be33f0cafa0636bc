"""From a model's name or folder to an engine that has passed its checks."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from akv.system import memory
from akv.system.cache import SpillFolder
from akv.system.contract import ModelError
from akv.system.embedded.loop import Loop
from akv.system.kernels import Library, NativeDecoder
from akv.system.kernels.native.build import THIS_CPU
from akv.system.model.assembly import Assembly, Options
from akv.system.model.checks.shrunk import shrunk_model
from akv.system.model.cpu import assemble, cache_size, cpu_engine, load_kernels
from akv.system.model.forward import cuda
from akv.system.model.gpu import gpu_engine
from akv.system.model.inspect.architecture import window_of
from akv.system.model.loading.files import explained, load_weights, read_config
from akv.system.model.loading.footprint import IF_TOO_LARGE, Footprint, footprint_of, host_shortage, require_room

logger = logging.getLogger(__name__)

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_SPILL_BYTES = 10 * 10**9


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
    drafts: bool = True,
) -> Loop:
    """Raises `ModelError`.

    `device` is "cuda", "cpu", or "auto" for a GPU wherever one works. `kernels` is "native", "torch", or "auto" for the
    fastest that run.
    """
    if threads:
        torch.set_num_threads(threads)
    folder = _spill_folder(spill_dir, spill_bytes or _SPILL_BYTES) if spill_dir else None
    options = Options(cache_tokens, tuple(stop_tokens), drop_aware_eviction, folder, drafts)
    tries_gpu = _tries_gpu(device, kernels, quantize)
    config = read_config(model)
    with explained(f"cannot run {model} exactly"):
        window_of(config)
        if tries_gpu and dtype != "float32":
            _check_in_float32(config, None)
    if tries_gpu:
        with explained(f"cannot load {model}"):
            footprint = footprint_of(config, _DTYPES[dtype], native=False)
        if shortage := host_shortage(footprint, memory.free_bytes()):  # the CPU is no way out, as it needs more
            raise ModelError(f"{model} does not fit: {shortage}. {IF_TOO_LARGE}")
        try:
            with explained(f"cannot run {model} on the GPU"):
                return _on_gpu(model, config, footprint, _DTYPES[dtype], kernels, options)
        except ModelError as error:
            if device == "cuda":
                raise ModelError(f"{str(error).rstrip('.')}. Try --device cpu.") from error
            logger.warning("Running on the CPU, since AKV %s", str(error))  # a string keeps no tensors alive
        cuda.release_memory()
    return _on_cpu(model, config, _DTYPES[dtype], quantize, kernels, options)


def _check_in_float32(config: Any, library: Library | None) -> None:
    """With fewer bits, rounding can hide a small mistake from the check of the model itself, which is on `library`."""
    if NativeDecoder.is_plain(config):
        return
    try:
        shrunk = shrunk_model(config)
    except Exception as error:  # which says nothing against the model
        logger.warning("Checking the model less closely, since Transformers fails on a shrunk copy of it: %s", error)
    else:
        is_native = library and NativeDecoder.supports(config)
        assemble(shrunk, Library(torch.float32, 1, [*THIS_CPU, "-O0"]) if is_native else None)  # quick to compile


def _on_gpu(model: str, config: Any, footprint: Footprint, dtype: torch.dtype, kernels: str, options: Options) -> Loop:
    gpu = cuda.Gpu()
    require_room(model, config, footprint, gpu.free_bytes(), "GPU memory")
    return gpu_engine(load_weights(model, dtype), gpu, kernels, options)


def _on_cpu(model: str, config: Any, dtype: torch.dtype, quantize: str | None, kernels: str, options: Options) -> Loop:
    library = load_kernels(kernels, dtype, quantize)
    if dtype != torch.float32 or quantize:
        with explained(f"cannot run {model} exactly"):
            _check_in_float32(config, library)
    free_bytes = memory.free_bytes()  # now, since weights that are only mapped would count as free
    with explained(f"cannot load {model}"):
        footprint = footprint_of(config, dtype, quantize, native=library is not None)
    require_room(model, config, footprint, free_bytes)
    loaded = load_weights(model, dtype)
    with explained(f"cannot run {model} exactly"):
        assembly = Assembly(loaded, options, quantize)
    cache_tokens = cache_size(assembly, free_bytes - footprint.weights_bytes, options.cache_tokens)
    with explained(f"cannot run {model} exactly"):
        return cpu_engine(loaded, assembly, library, cache_tokens)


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
