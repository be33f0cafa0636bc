import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from akv.reference.layers import attention_layers, empty_cache, masks
from akv.reference.rotation import turns_of


class State:
    """The active cache of one history. A drop really removes entries, and a reposition really turns keys.

    `model` is a causal language model from Transformers. Its recurrent layers, if it has any, see every token.
    """

    def __init__(self, model: Any) -> None:
        if getattr(model.config, "attn_logit_softcapping", None):  # Transformers' default attention leaves the cap out
            model.set_attn_implementation("eager")
        self._model = model
        self._cache = empty_cache(model.config)
        self._history_tokens = 0
        self._next_position = 0
        self._indices: list[int] = []  # of the active tokens, in the history
        self._positions: list[int] = []

    def append(self, tokens: Sequence[int]) -> torch.Tensor:
        """Computes the tokens against the active cache, and returns the log-probabilities of the token after them."""
        return self._compute(tokens, kept_rows=1)[0].cpu()

    def score(self, tokens: Sequence[int]) -> torch.Tensor:
        """Appends the tokens, and returns the log-probability of each but the first."""
        rows = self._compute(tokens, kept_rows=len(tokens))
        return rows[range(len(tokens) - 1), list(tokens[1:])].cpu()

    def drop(self, indices: Iterable[int]) -> None:
        """Removes the entries of the tokens at these indices of the history. Positions stay as they are."""
        dropped = set(indices)
        kept = [row for row, index in enumerate(self._indices) if index not in dropped]
        for layer in attention_layers(self._cache):
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self._indices = [self._indices[row] for row in kept]
        self._positions = [self._positions[row] for row in kept]

    def reposition(self) -> None:
        """Moves the r active entries to positions 0..r-1, turning each key from its old position to its new one."""
        new_positions = list(range(len(self._positions)))
        distances = torch.tensor(new_positions, dtype=torch.float64) - torch.tensor(self._positions)
        for layer, turns in zip(attention_layers(self._cache), turns_of(self._model), strict=False):
            layer.keys, layer.values = turns[0](layer.keys, distances), turns[1](layer.values, distances)
        self._positions = new_positions
        self._next_position = len(new_positions)

    def copy(self) -> "State":
        """A state that goes its own way from here, on the same model."""
        return copy.deepcopy(self, {id(self._model): self._model})

    @torch.no_grad()
    def _compute(self, tokens: Sequence[int], kept_rows: int) -> torch.Tensor:
        model, positions = self._model, range(self._next_position, self._next_position + len(tokens))
        self._indices += range(self._history_tokens, self._history_tokens + len(tokens))
        self._positions += positions
        self._history_tokens += len(tokens)
        self._next_position += len(tokens)
        output = model(
            torch.tensor([list(tokens)], device=model.device),
            attention_mask=masks(model, positions, self._positions),
            position_ids=torch.tensor([positions], device=model.device),
            cache=self._cache,
            logits_to_keep=kept_rows,
        )
        return torch.log_softmax(output.logits[0].float(), dim=-1)
