"""Memory for what every step reads from end to end. On huge pages it is read markedly faster."""

import contextlib
import ctypes
import mmap

import torch

_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64


class Arena:
    """Cuts buffers from large slabs, so that small ones share huge pages. A slab is freed with its last buffer."""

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
