"""How the tensors in a model's cache turn with position, learnt from what Transformers itself puts there."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from akv.reference.layers import attention_layers, empty_cache

Turn = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # ([..., entries, numbers], distances [entries])

_DISTANCE = 100
_known: WeakKeyDictionary[Any, list[list[Turn]]] = WeakKeyDictionary()


def turns_of(model: Any) -> list[list[Turn]]:
    """For each attention layer, the turn of its keys and of its values.

    Both are asked for, because under latent attention Transformers keeps the rotary part of a key as the "value".
    """
    if model not in _known:
        options: list[Turn] = [lambda vectors, _: vectors]
        for name, frequencies in model.named_buffers():
            if name.endswith("inv_freq"):
                options += [partial(_turn, frequencies.double().cpu(), neighbours) for neighbours in (False, True)]
        _known[model] = [
            [_explaining(here.keys, there.keys, options), _explaining(here.values, there.values, options)]
            for here, there in zip(_lone_token(model, 0), _lone_token(model, _DISTANCE), strict=True)
        ]
    return _known[model]


def _turn(frequencies: torch.Tensor, neighbours: bool, vectors: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    """The leading numbers are the parts of complex ones: side by side, or all the real parts first."""
    n = min(len(frequencies), vectors.shape[-1] // 2)
    real, imaginary = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if neighbours else (slice(0, n), slice(n, 2 * n))
    factors = torch.exp(1j * torch.outer(distances, frequencies[:n])).to(vectors.device)
    turned = torch.complex(vectors[..., real].double(), vectors[..., imaginary].double()) * factors
    result = vectors.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


@torch.no_grad()
def _lone_token(model: Any, position: int) -> list[Any]:
    cache = empty_cache(model.config)
    token, place = (torch.tensor([[n]], device=model.device) for n in (model.config.vocab_size // 2, position))
    model(token, position_ids=place, cache=cache)
    return attention_layers(cache)


def _explaining(here: torch.Tensor, there: torch.Tensor, options: list[Turn]) -> Turn:
    distance = torch.tensor([_DISTANCE], dtype=torch.float64)
    errors = [float((turn(here, distance) - there).norm() / there.norm()) for turn in options]
    if not min(errors) < (1e-3 if here.dtype == torch.float32 else 0.1):
        raise NotImplementedError("the reference does not know how this model's keys turn with position")
    return options[errors.index(min(errors))]
