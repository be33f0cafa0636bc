"""The recurrent layers' part of vLLM's cache. Operations leave a state alone, so it is copied as bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

NULL_BLOCK = 0  # stands in a request's table wherever vLLM has freed a block


class StateLayer(NamedTuple):
    layer: Any  # its `kv_cache` is a few tensors, each [blocks, ...]
    group: int  # whose table of blocks it uses
    block_tokens: int  # the state moves on to the table's next block after so many


class States:
    """Those of all layers as one row of bytes. A state that has seen so many `tokens` is in the last one's block."""

    def __init__(self, layers: Sequence[StateLayer]) -> None:
        self._layers = layers
        self.state_bytes = sum(part[0].nbytes for each in layers for part in each.layer.kv_cache)

    def read(self, blocks: Sequence[Sequence[int]], tokens: int, row: Tensor) -> None:
        for part, stored in self._parts(blocks, tokens, row):
            stored.copy_(part)

    def write(self, blocks: Sequence[Sequence[int]], tokens: int, row: Tensor) -> None:
        for part, stored in self._parts(blocks, tokens, row):
            part.copy_(stored)

    def _parts(self, blocks: Sequence[Sequence[int]], tokens: int, row: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        for layer, group, block_tokens in self._layers:
            if (block := blocks[group][(tokens - 1) // block_tokens]) == NULL_BLOCK:
                raise LookupError("vLLM has freed the block of its state")
            for part in layer.kv_cache:
                yield part[block].view(-1).view(torch.uint8), row[done : done + part[block].nbytes]
                done += part[block].nbytes
