"""One layer's part of vLLM's paged cache.

It is written by the attention backend's own writer. Backends have no reader, and the shape that they report need not be
the order inside a block, so the order is learnt by writing numbers and seeing where they land.
"""

from typing import Any

import torch
from torch import Tensor

from akv.system.contract import ModelError

_BASE = 128  # digits this small are exact in every 16-bit type


class Pages:
    """An entry is a row of `width`: the keys of all heads, then their values. Create it while the cache is idle."""

    def __init__(self, layer: Any, block_tokens: int) -> None:
        self._layer = layer
        self._block_tokens = block_tokens
        self._key_width = layer.num_kv_heads * layer.head_size
        self.width: int = self._key_width + layer.num_kv_heads * layer.head_size_v
        cache: Tensor = layer.kv_cache
        self.dtype, self.device = cache.dtype, cache.device
        self.token_bytes = self.width * cache.dtype.itemsize
        # A kernel's blocks may be smaller than the scheduler's.
        parts, left_over = divmod(block_tokens * self.width, cache[0].numel())
        if left_over or len(cache) % parts or not hasattr(layer.impl, "do_kv_cache_update"):
            raise ModelError(f"its attention backend keeps a cache of {list(cache.shape)} that cannot be copied")
        self._blocks: Tensor = cache.unflatten(0, (-1, parts))
        self._order = self._learn_order()
        self._check()

    def split(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [tokens, heads, dim]."""
        keys, values = entries[:, : self._key_width], entries[:, self._key_width :]
        return keys.unflatten(1, (self._layer.num_kv_heads, -1)), values.unflatten(1, (self._layer.num_kv_heads, -1))

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        layer = self._layer
        layer.impl.do_kv_cache_update(layer, keys.contiguous(), values.contiguous(), layer.kv_cache, slots)

    def read(self, slots: Tensor) -> Tensor:
        blocks, numbers = torch.unique_consecutive(slots // self._block_tokens, return_inverse=True)
        entries = self._blocks[blocks].flatten(1).index_select(1, self._order).view(-1, self.width)
        return entries[numbers * self._block_tokens + slots % self._block_tokens]

    def _learn_order(self) -> Tensor:
        """For each number of a block's entries, where in the block it lies."""
        codes = torch.arange(self._block_tokens * self.width, device=self.device)
        slots = torch.arange(self._block_tokens, device=self.device)
        found, unit = torch.zeros_like(codes), 1
        while unit < len(codes):
            self.write(slots, *self.split((codes // unit % _BASE).to(self.dtype).view(-1, self.width)))
            found += self._blocks[0].flatten().long() * unit
            unit *= _BASE
        self._blocks[0].zero_()
        return found.argsort()

    def _check(self) -> None:
        blocks = torch.tensor(sorted({0, len(self._blocks) // 2, len(self._blocks) - 1}), device=self.device)
        slots = (blocks[:, None] * self._block_tokens + torch.arange(self._block_tokens, device=self.device)).flatten()
        entries = torch.randn(len(slots), self.width, generator=torch.Generator().manual_seed(0))
        entries = entries.to(self.device, self.dtype)
        self.write(slots, *self.split(entries))
        same = torch.equal(self.read(slots), entries)
        self._blocks[blocks] = 0
        if not same:
            raise ModelError("its attention backend does not keep entries as they were written")
