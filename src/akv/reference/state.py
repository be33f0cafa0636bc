from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import DynamicCache


class State:
    """The active cache of one history. A drop really removes entries, and a reposition really turns keys.

    `model` is a causal language model from Transformers whose layers all attend in full, with Llama's rotary layout.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = DynamicCache()
        self._history_tokens = 0
        self._next_position = 0
        self._indices: list[int] = []  # of the active tokens, in the history
        self._positions: list[int] = []

    @torch.no_grad()
    def append(self, tokens: Sequence[int]) -> torch.Tensor:
        """Computes the tokens against the active cache, and returns the log-probabilities of the token after them."""
        positions = range(self._next_position, self._next_position + len(tokens))
        visible = torch.ones(len(tokens), len(self._indices) + len(tokens)).tril(len(self._indices))
        output = self._model(
            torch.tensor([list(tokens)]),
            visible.log()[None, None].to(self._model.dtype),  # the mask, added to the scores
            torch.tensor([positions]),
            self._cache,
            logits_to_keep=1,
        )
        self._indices += range(self._history_tokens, self._history_tokens + len(tokens))
        self._positions += positions
        self._history_tokens += len(tokens)
        self._next_position += len(tokens)
        return torch.log_softmax(output.logits[0, -1].float(), dim=-1)

    def drop(self, indices: Iterable[int]) -> None:
        """Removes the entries of the tokens at these indices of the history. Positions stay as they are."""
        dropped = set(indices)
        kept = [row for row, index in enumerate(self._indices) if index not in dropped]
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self._indices = [self._indices[row] for row in kept]
        self._positions = [self._positions[row] for row in kept]

    def reposition(self) -> None:
        """Moves the r active entries to positions 0..r-1, turning each key from its old position to its new one."""
        new_positions = list(range(len(self._positions)))
        distances = torch.tensor(new_positions, dtype=torch.float64) - torch.tensor(self._positions)
        angles = torch.outer(distances, self._model.model.rotary_emb.inv_freq.double())
        for layer in self._cache.layers:
            turned = torch.complex(*layer.keys.double().chunk(2, dim=-1)) * torch.exp(1j * angles)
            layer.keys = torch.cat([turned.real, turned.imag], dim=-1).to(layer.keys.dtype)
        self._positions = new_positions
        self._next_position = len(new_positions)
