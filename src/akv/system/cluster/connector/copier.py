"""The worker's side of the connector: one rank's heads of each stored entry, and the copies to and from vLLM."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from akv.system.cache.runs import Ints
from akv.system.cluster.connector.ledger import Copy
from akv.system.cluster.connector.pages import Pages
from akv.system.cluster.connector.rotation import Rotation, Turns
from akv.system.cluster.connector.states import NULL_BLOCK, States

_PIECE_TOKENS = 2048  # of one layer at a time, since vLLM leaves little of a GPU's memory free


class Copier:
    """`blocks` are a request's tables, one for each group of layers. All of attention is in one `group`."""

    def __init__(
        self, layers: Sequence[tuple[Pages, Rotation]], capacity_tokens: int, group: int, states: States
    ) -> None:
        self._layers, self._group, self._states = layers, group, states
        self.device, self._block_tokens = layers[0][0].device, layers[0][0].block_tokens
        # Never written as a whole, so the system gives memory only to the slots that have been used.
        self._stored = [
            torch.empty(capacity_tokens, pages.width, dtype=pages.dtype, device="cpu") for pages, _ in layers
        ]
        self._sound = np.zeros(capacity_tokens, dtype=bool)  # a load may be sent before a failed save is known

    def spoil(self, copy: Copy) -> None:
        """Its slots cannot be loaded until it has been saved."""
        self._sound[copy.all_slots] = False

    @torch.inference_mode()
    def save(self, blocks: Sequence[Sequence[int]], copy: Copy) -> None:
        for piece, paged in self._pieces(blocks, copy.places):
            slots = torch.tensor(copy.slots[piece], device="cpu")
            rows = self._layers[0][0].rows_of(paged)
            for (pages, _), stored in zip(self._layers, self._stored, strict=True):
                stored.index_copy_(0, slots, pages.read(rows).cpu())
        if copy.state:
            slots, row, parts = self._state_row(copy.state.slots)
            self._states.read(blocks, copy.state.tokens, row)
            for stored, part in parts:
                stored.index_copy_(0, slots, part)
        self._sound[copy.all_slots] = True

    @torch.inference_mode()
    def load(self, blocks: Sequence[Sequence[int]], copy: Copy) -> None:
        assert copy.turns is not None
        if not self._sound[copy.all_slots].all():
            raise LookupError("some of the entries were never saved")
        if copy.state:  # The last block may have held a state, whose bytes attention could read as NaN past the end.
            for pages, _ in self._layers:
                pages.clear(blocks[self._group][copy.places[-1] // self._block_tokens])
        for piece, paged in self._pieces(blocks, copy.places):
            slots = torch.tensor(copy.slots[piece], device="cpu")
            turns = Turns(torch.tensor(copy.turns[piece], device=self.device)) if copy.turns[piece].any() else None
            for (pages, rotation), stored in zip(self._layers, self._stored, strict=True):
                # From page-locked memory, a GPU takes one layer while the next is gathered.
                staged = stored.new_empty(len(slots), pages.width, pin_memory=paged.is_cuda)
                torch.index_select(stored, 0, slots, out=staged)
                keys, values = pages.split(staged.to(self.device, non_blocking=True))
                pages.write(paged, keys if turns is None else rotation.turn(keys, turns), values)
        if copy.state:
            slots, row, parts = self._state_row(copy.state.slots)
            for stored, part in parts:
                torch.index_select(stored, 0, slots, out=part)
            self._states.write(blocks, copy.state.tokens, row)

    def _pieces(self, blocks: Sequence[Sequence[int]], places: Ints) -> Iterator[tuple[slice, Tensor]]:
        """Parts of the copy, and their slots in vLLM's cache."""
        holding = np.asarray(blocks[self._group])[places // self._block_tokens]
        if (holding == NULL_BLOCK).any():
            raise LookupError("vLLM has freed some of its blocks")
        paged = holding * self._block_tokens + places % self._block_tokens
        for start in range(0, len(paged), _PIECE_TOKENS):
            piece = slice(start, start + _PIECE_TOKENS)
            yield piece, torch.tensor(paged[piece], device=self.device)

    def _state_row(self, slots: Ints) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """A state's slots, a row of as many bytes as they hold, and each layer's store with its part of the row."""
        sizes = [len(slots) * pages.token_bytes for pages, _ in self._layers]
        row = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu")
        parts = zip(self._stored, row.split(sizes), strict=True)
        pairs = [(stored.view(torch.uint8), part.view(len(slots), -1)) for stored, part in parts]
        return torch.tensor(slots, device="cpu"), row, pairs
