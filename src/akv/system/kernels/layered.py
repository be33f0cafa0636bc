"""A model whose layers attend in different ways, on kernels that each know one way.

Every rotary scheme becomes the kernels' own by reordering a head's elements, which changes no dot product: the two
elements of a pair go half a head apart, and elements that do not turn are pairs with a frequency of zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from akv.system.kernels.layout import Attend, AttentionShape, Ints, Layout


@dataclass(frozen=True, slots=True)
class LayerShape:
    kind: int  # of `ModelShape.kinds`
    index: int  # among that kind's layers; those that share their keys and values have the same
    order: tuple[int, ...] | None  # the element of a key that goes to each place, once it is padded with zeros


@dataclass(frozen=True, slots=True)
class ModelShape:
    kinds: tuple[AttentionShape, ...]
    layers: tuple[LayerShape, ...]  # the attention layers, in the order they run

    @property
    def is_plain(self) -> bool:
        """Whether one kernel can be given every layer as it is."""
        return self.layers == tuple(LayerShape(0, index, None) for index in range(len(self.layers)))

    def entry_bytes(self, dtype: torch.dtype) -> int:
        return sum(kind.entry_bytes(dtype) for kind in self.kinds)


class Entries(Protocol):
    order: str
    entry_bytes: int

    def read(self, slots: Ints) -> NDArray[np.uint8]: ...

    def write(self, slots: Ints, entries: NDArray[np.uint8]) -> None: ...

    def take(self, slots: Ints) -> torch.Tensor: ...

    def put(self, slots: Ints, entries: torch.Tensor) -> None: ...


class Kernel(Protocol):
    def bind(self, layout: Layout) -> Attend: ...

    def storage(self) -> Entries: ...


K = TypeVar("K", bound=Kernel)


class LayeredAttention(Generic[K]):
    def __init__(self, shape: ModelShape, kernel: Callable[[AttentionShape], K], device: torch.device | str = "cpu"):
        self.shape = shape
        self.kernels = [kernel(kind) for kind in shape.kinds]
        self._orders = [torch.tensor(layer.order, device=device) if layer.order else None for layer in shape.layers]

    def storage(self) -> Entries:
        parts = [kernel.storage() for kernel in self.kernels]
        return parts[0] if len(parts) == 1 else _Joined(parts)

    def bind(self, layout: Layout) -> Attend:
        return partial(self._attend, [kernel.bind(layout) for kernel in self.kernels])

    def _attend(
        self,
        attends: list[Attend],
        number: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        layer, order = self.shape.layers[number], self._orders[number]
        if order is None:
            return attends[layer.kind](layer.index, queries, keys, values, scale)
        q, k, v = (pad(tensor, (0, len(order) - tensor.shape[-1])) for tensor in (queries, keys, values))
        return attends[layer.kind](layer.index, q[..., order], k[..., order], v, scale)[..., : values.shape[-1]]


class _Joined:
    def __init__(self, parts: list[Entries]) -> None:
        self.order = " + ".join(part.order for part in parts)
        self.entry_bytes = sum(part.entry_bytes for part in parts)
        self._parts = parts

    def read(self, slots: Ints) -> NDArray[np.uint8]:
        return np.concatenate([part.read(slots) for part in self._parts], axis=1)

    def write(self, slots: Ints, entries: NDArray[np.uint8]) -> None:
        pieces = np.split(entries, np.cumsum([part.entry_bytes for part in self._parts[:-1]]), axis=1)
        for part, piece in zip(self._parts, pieces, strict=True):
            part.write(slots, np.ascontiguousarray(piece))

    def take(self, slots: Ints) -> torch.Tensor:
        return torch.cat([part.take(slots) for part in self._parts], dim=1)

    def put(self, slots: Ints, entries: torch.Tensor) -> None:
        for part, piece in zip(self._parts, entries.split([part.entry_bytes for part in self._parts], 1), strict=True):
            part.put(slots, piece)
