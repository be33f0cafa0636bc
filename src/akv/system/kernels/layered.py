"""A model whose layers attend in different ways, on kernels that each know one way.

Every rotary scheme becomes the kernels' own by reordering a head's elements, which changes no dot product: the two
elements of a pair go half a head apart, and elements that do not turn are pairs with a frequency of zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import torch
from torch.nn.functional import pad

from akv.system.kernels.layout import Attend, AttentionShape, Layout
from akv.system.kernels.storage import Storage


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
        return self.is_uniform and self.layers[0].order is None

    @property
    def is_uniform(self) -> bool:
        """Whether one kernel can be given every layer, once all their keys are put in one order."""
        return self.layers == tuple(LayerShape(0, index, self.layers[0].order) for index in range(len(self.layers)))

    def entry_bytes(self, dtype: torch.dtype) -> int:
        return sum(kind.entry_bytes(dtype) for kind in self.kinds)


class Kernel(Protocol):
    def bind(self, layout: Layout) -> Attend: ...

    def storage(self) -> Storage: ...


K = TypeVar("K", bound=Kernel)


class LayeredAttention(Generic[K]):
    def __init__(self, shape: ModelShape, kernel: Callable[[AttentionShape], K], device: torch.device | str = "cpu"):
        self.shape = shape
        self.kernels = [kernel(kind) for kind in shape.kinds]
        self._orders = [torch.tensor(layer.order, device=device) if layer.order else None for layer in shape.layers]

    def storage(self) -> Storage:
        kinds = [kernel.storage() for kernel in self.kernels]
        return Storage(" + ".join(kind.order for kind in kinds), [part for kind in kinds for part in kind.parts])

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
