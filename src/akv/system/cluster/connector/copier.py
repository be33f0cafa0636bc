"""The worker's side of the connector: one rank's heads of each stored entry, and the copies to and from vLLM."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from akv.system.cache.runs import Ints
from akv.system.cluster.connector.ledger import Copy
from akv.system.cluster.connector.pages import Pages
from akv.system.cluster.connector.rotation import Rotation

_PIECE_TOKENS = 2048  # of one layer at a time, since vLLM leaves little of a GPU's memory free
_NULL_BLOCK = 0  # stands in a request's table wherever vLLM has freed a block


class Copier:
    def __init__(self, layers: Sequence[tuple[Pages, Rotation]], block_tokens: int, capacity_tokens: int) -> None:
        self._layers = layers
        self._block_tokens = block_tokens
        self.capacity_tokens = capacity_tokens
        # Never written as a whole, so the system gives memory only to the slots that have been used.
        self._stored = [
            torch.empty(self.capacity_tokens, pages.width, dtype=pages.dtype, device="cpu") for pages, _ in layers
        ]
        self._sound = np.zeros(self.capacity_tokens, dtype=bool)  # a load may be sent before a failed save is known

    def spoil(self, copy: Copy) -> None:
        """Its slots cannot be loaded until it has been saved."""
        self._sound[copy.slots] = False

    @torch.inference_mode()
    def save(self, blocks: Sequence[int], copy: Copy) -> None:
        for piece, paged in self._pieces(blocks, copy.places):
            slots = torch.tensor(copy.slots[piece], device="cpu")
            for (pages, _), stored in zip(self._layers, self._stored, strict=True):
                stored.index_copy_(0, slots, pages.read(paged).cpu())
        self._sound[copy.slots] = True

    @torch.inference_mode()
    def load(self, blocks: Sequence[int], copy: Copy) -> None:
        assert copy.turns is not None
        if not self._sound[copy.slots].all():
            raise LookupError("some of the entries were never saved")
        for piece, paged in self._pieces(blocks, copy.places):
            slots = torch.tensor(copy.slots[piece], device="cpu")
            turns = torch.tensor(copy.turns[piece], device=paged.device) if copy.turns[piece].any() else None
            for (pages, rotation), stored in zip(self._layers, self._stored, strict=True):
                # From page-locked memory, a GPU takes one layer while the next is gathered.
                staged = stored.new_empty(len(slots), pages.width, pin_memory=paged.is_cuda)
                torch.index_select(stored, 0, slots, out=staged)
                keys, values = pages.split(staged.to(pages.device, non_blocking=True))
                pages.write(paged, keys if turns is None else rotation.turn(keys, turns), values)

    def _pieces(self, blocks: Sequence[int], places: Ints) -> Iterator[tuple[slice, Tensor]]:
        """Parts of the copy, and their slots in vLLM's cache."""
        holding = np.asarray(blocks)[places // self._block_tokens]
        if (holding == _NULL_BLOCK).any():
            raise LookupError("vLLM has freed some of its blocks")
        paged = holding * self._block_tokens + places % self._block_tokens
        for start in range(0, len(paged), _PIECE_TOKENS):
            piece = slice(start, start + _PIECE_TOKENS)
            yield piece, torch.tensor(paged[piece], device=self._layers[0][0].device)
