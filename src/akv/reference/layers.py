"""What each layer of a model keeps and sees, by its config."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, get_layer_types_and_kwargs

_KNOWN_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "dummy"}


def empty_cache(config: Any) -> Any:
    """Sliding layers keep all their keys too, since a reposition brings old ones back into the window."""
    types, _ = get_layer_types_and_kwargs(config)
    if unknown := set(types) - _KNOWN_TYPES:
        raise NotImplementedError(f"the reference does not run {min(unknown)} layers")
    cache = DynamicCache(config=config)
    cache.layers = [DynamicLayer() if type(each) is DynamicSlidingWindowLayer else each for each in cache.layers]
    return cache


def attention_layers(cache: Any) -> list[Any]:
    """Those that have entries: not the recurrent ones, nor those that read another layer's."""
    return [layer for layer in cache.layers if isinstance(layer, DynamicLayer) and layer.is_initialized]


def masks(model: Any, queries: Sequence[int], keys: Sequence[int]) -> torch.Tensor | dict[str, torch.Tensor | None]:
    """What is added to the scores, from the positions of queries and keys: one mask, or one for each type of layer."""
    window = getattr(model.config, "sliding_window", None) or 0
    types = getattr(model.config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    distances = torch.tensor(queries, device=model.device)[:, None] - torch.tensor(keys, device=model.device)

    def mask(visible: torch.Tensor) -> torch.Tensor:
        return visible.log()[None, None].to(model.dtype)

    if "sliding_attention" not in types:
        return mask(distances >= 0)
    sliding = mask((distances >= 0) & (distances < window))
    if "full_attention" not in types:
        return sliding
    return dict.fromkeys(types) | {"full_attention": mask(distances >= 0), "sliding_attention": sliding}
