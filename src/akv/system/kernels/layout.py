"""What every attention kernel is told: the model's shape once, and a batch's layout at each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int64]

# (layer, queries [rows, heads, dim], keys and values [rows, kv_heads, dim], scale) -> [rows, heads, dim].
# It writes the keys and values to the rows' slots, and then attends.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]


@dataclass(frozen=True, slots=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: NDArray[np.float64]  # [head_dim / 2], radians a position; element i pairs with i + head_dim / 2
    window: int | None = None  # a row at position p sees the keys now at positions above p - window
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    sinks: NDArray[np.float32] | None = None  # [layers, heads]: one more score in each softmax, with no value

    def turns(self, distances: Ints) -> NDArray[np.float32]:
        """[distances, head_dim]: the cosines and then the sines. Angles are large, so they are formed in float64."""
        angles = np.outer(distances, self.frequencies)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)

    def entry_bytes(self, dtype: torch.dtype) -> int:
        """One token's keys and values, in all layers, and under a window its position."""
        return 2 * self.layers * self.kv_heads * self.head_dim * dtype.itemsize + (4 if self.window else 0)


@dataclass(frozen=True, slots=True)
class Carry:
    """A sequence's consecutive rows, and the slots of its recurrent state before them (none at its start) and after."""

    rows: int
    before: Ints
    after: Ints


@dataclass(frozen=True, slots=True)
class Layout:
    """A batch's rows, cut into segments. A row attends to its segment's extents, which end with the segment's rows."""

    slots: Ints  # [rows]: where each row's key and value go
    segments: Ints  # [segments, 2]: how many rows and how many extents each has
    extents: Ints  # [extents, 3]: first slot, length, and how far its keys have moved since they were computed
    positions: Ints | None = None  # [rows]: only sliding windows need them
    carries: Sequence[Carry] = ()  # for each sequence in turn: only recurrent layers need them
