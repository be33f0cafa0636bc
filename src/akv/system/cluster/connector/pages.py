"""One layer's part of vLLM's paged cache.

It is written by the attention backend's own writer. Backends have no reader, and the shape that they report need not be
the order inside a block, so the order is learnt by writing numbers and seeing where they land.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from akv.system.contract import ModelError

_BASE = 128  # digits this small are exact in every 16-bit type


class BlockRows(NamedTuple):
    """Slots of the cache, as the blocks that they lie in and their rows among those blocks' entries."""

    blocks: Tensor
    rows: Tensor


class Pages:
    """An entry is a row of `width`: the keys of all heads, then their values. Create it while the cache is idle."""

    def __init__(self, layer: Any, block_tokens: int) -> None:
        self._layer = layer
        self.block_tokens = block_tokens
        self._key_width, value_width = self._widths()
        self.width = self._key_width + value_width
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

    def clear(self, block: int) -> None:
        self._blocks[block].zero_()

    def rows_of(self, slots: Tensor) -> BlockRows:
        """The same for every layer."""
        blocks, numbers = torch.unique_consecutive(slots // self.block_tokens, return_inverse=True)
        return BlockRows(blocks, numbers * self.block_tokens + slots % self.block_tokens)

    def read(self, where: BlockRows) -> Tensor:
        entries = self._blocks.index_select(0, where.blocks).flatten(1).index_select(1, self._order)
        return entries.view(-1, self.width).index_select(0, where.rows)

    def _widths(self) -> tuple[int, int]:
        layer = self._layer
        return layer.num_kv_heads * layer.head_size, layer.num_kv_heads * layer.head_size_v

    def _learn_order(self) -> Tensor:
        """For each number of a block's entries, where in the block it lies."""
        codes = torch.arange(self.block_tokens * self.width, device=self.device)
        slots = torch.arange(self.block_tokens, device=self.device)
        found, unit = torch.zeros_like(codes), 1
        while unit < len(codes):
            self.write(slots, *self.split((codes // unit % _BASE).to(self.dtype).view(-1, self.width)))
            found += self._blocks[0].flatten().long() * unit
            unit *= _BASE
        self.clear(0)
        return found.argsort()

    def _check(self) -> None:
        blocks = torch.tensor(sorted({0, len(self._blocks) // 2, len(self._blocks) - 1}), device=self.device)
        slots = (blocks[:, None] * self.block_tokens + torch.arange(self.block_tokens, device=self.device)).flatten()
        entries = torch.randn(len(slots), self.width, generator=torch.Generator().manual_seed(0))
        entries = entries.to(self.device, self.dtype)
        self.write(slots, *self.split(entries))
        same = torch.equal(self.read(self.rows_of(slots)), entries)
        self._blocks[blocks] = 0
        if not same:
            raise ModelError("its attention backend does not keep entries as they were written")


class LatentPages(Pages):
    """Under latent attention all heads share one entry. Its rotary part counts as key, and the rest as value."""

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        layer, latents = self._layer, values.squeeze(1).contiguous()
        layer.impl.do_kv_cache_update(
            latents, keys.contiguous(), layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale
        )

    def _widths(self) -> tuple[int, int]:
        return self._layer.qk_rope_head_dim, self._layer.kv_lora_rank
