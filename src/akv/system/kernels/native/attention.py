from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from akv.system.kernels.layout import Attend, AttentionShape, Ints, Layout, Window
from akv.system.kernels.native.library import CEntries, CLayout, Library
from akv.system.kernels.storage import Storage


def _turns_undoing(shape: AttentionShape, shifts: bytes) -> tuple[NDArray[np.float32], Ints]:
    """A turn for each distinct shift, and which of them each shift has."""
    distinct, numbers = np.unique(np.frombuffer(shifts, np.int64), return_inverse=True)
    return shape.turns(-distinct), numbers


class NativeAttention:
    """Attention over extents in C++. The order of the numbers within a stored entry is the kernel's own."""

    def __init__(self, library: Library, shape: AttentionShape, capacity: int) -> None:
        self.shape = shape
        self._library = library
        padded_dim = shape.head_dim + -shape.head_dim % (2 * library.lanes)
        entry_bytes = 2 * padded_dim * library.dtype.itemsize
        self._entries = library.arena.take(shape.layers * shape.kv_heads * capacity * entry_bytes)
        self._window = Window(shape.window, capacity) if shape.window else None
        self._sinks = None if shape.sinks is None else np.ascontiguousarray(shape.sinks, dtype=np.float32)
        self.c = CEntries(
            self._entries.data_ptr(),
            capacity,
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            shape.softcap or 0,
            None if self._sinks is None else self._sinks.ctypes.data,
        )
        # One step of decoding has the shifts of the step before.
        self._turns_undoing = lru_cache(maxsize=1)(partial(_turns_undoing, shape))

    def storage(self) -> Storage:
        entries = self._entries.view(self.shape.layers * self.shape.kv_heads, self.c.capacity, -1)
        return Storage.of(entries, f"native, {self._library.lanes} lanes", self._window)

    def describe(self, layout: Layout) -> CLayout:
        """The layout as the kernel takes it, with each shift replaced by the turn of the query that undoes it."""
        layout, passed = self._window.narrow(layout) if self._window else (layout, None)
        extents = layout.extents.astype(np.int64)
        turns, extents[:, 2] = self._turns_undoing(extents[:, 2].tobytes())
        tables = (layout.slots, layout.segments, extents, turns, passed)
        arrays = [np.ascontiguousarray(table) for table in tables if table is not None]
        described = CLayout(len(layout.slots), len(layout.segments), *(array.ctypes.data for array in arrays))
        described.arrays = arrays  # they must live as long as the pointers to them
        return described

    def bind(self, layout: Layout) -> Attend:
        return partial(self._attend, self.describe(layout))

    def _attend(
        self, layout: CLayout, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> torch.Tensor:
        inputs = [tensor.float().contiguous() for tensor in (queries, keys, values)]
        out = torch.empty_like(inputs[0])
        pointers = [tensor.data_ptr() for tensor in inputs]
        self._library.c.akv_attend(self._library.threads, self.c, layout, layer, *pointers, scale, out.data_ptr())
        return out.to(queries.dtype)
