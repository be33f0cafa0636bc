"""The compiled kernels, loaded: the Python side of `cpp/exports.cpp` and of the structures in its headers."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_double, c_int64, c_void_p

import torch

from akv.system.kernels.native.build import THIS_CPU, BuildError, build


class CLinear(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("panels", "bias")),
        *((name, c_int64) for name in ("outputs", "inputs", "is_int8")),
    )


class CNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_double))


class CEntries(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("capacity", "heads", "kv_heads", "head_dim")),
        ("softcap", c_double),
        ("sinks", c_void_p),
    )


class CLayout(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("row_count", "segment_count")),
        *((name, c_void_p) for name in ("slots", "segments", "extents", "turns", "passed")),
    )


_BATCH = (POINTER(CEntries), POINTER(CLayout))
_SIGNATURES = {
    "akv_lanes": (c_int64, ()),
    "akv_level": (c_char_p, ()),
    "akv_start_threads": (c_void_p, (c_int64,)),
    "akv_stop_threads": (None, (c_void_p,)),
    "akv_packed_bytes": (c_int64, (c_void_p, c_void_p, c_int64, c_int64, c_int64)),
    "akv_pack": (None, (c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)),
    "akv_linear": (None, (c_void_p, POINTER(CLinear), c_void_p, c_int64, c_void_p)),
    "akv_experts": (None, (c_void_p, POINTER(CLinear), c_int64, c_void_p, c_int64, c_void_p, c_int64, c_void_p)),
    "akv_attend": (None, (c_void_p, *_BATCH, c_int64, c_void_p, c_void_p, c_void_p, c_double, c_void_p)),
    "akv_decode": (None, (c_void_p, c_void_p, *_BATCH, *[c_void_p] * 4, c_int64, c_void_p)),
}


class Library:
    """The kernels for one storage type, with their threads and memory. It serves one caller at a time.

    With `quantize="int8"`, linear layers keep their weights in 8 bits.
    """

    def __init__(
        self, dtype: torch.dtype, threads: int, flags: Sequence[str] = THIS_CPU, quantize: str | None = None
    ) -> None:
        if quantize not in (None, "int8"):
            raise ValueError(f"weights can be quantized to 'int8', not to {quantize!r}")
        self.dtype = dtype
        self.quantize = quantize
        self.arena = Arena()
        path = build([*flags, f"-DAKV_BFLOAT16={ {torch.float32: 0, torch.bfloat16: 1}[dtype] }"])
        try:
            self.c = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"cannot load {error}") from error
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = result, arguments
        self.lanes: int = self.c.akv_lanes()
        self.level: str = self.c.akv_level().decode()
        self.threads: int = self.c.akv_start_threads(threads)
        # Not at exit, when the engine's thread may still be inside a call.
        weakref.finalize(self, self.c.akv_stop_threads, self.threads).atexit = False


_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64


class Arena:
    """Memory for what every step reads from end to end, which on huge pages is markedly faster.

    It cuts buffers from large slabs, so that small ones share such pages. A slab is freed with its last buffer.
    """

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def take(self, size_bytes: int) -> torch.Tensor:
        if size_bytes >= _SLAB_BYTES // 8:
            return _map(size_bytes)
        if size_bytes > len(self._spare):
            self._spare = _map(_SLAB_BYTES)
        taken, self._spare = self._spare[:size_bytes], self._spare[size_bytes + -size_bytes % _LINE_BYTES :]
        return taken


def return_freed_memory() -> None:
    """glibc would keep the copies made while packing a model, which add up to as much as its 16-bit weights."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _map(size_bytes: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes the advice, and not every build of it
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
