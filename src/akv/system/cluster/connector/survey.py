"""What the model in this process does with positions, found by running its own attention modules."""

import gc
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from akv.system.cluster.connector.rotation import Rotation, frequencies_of, prove, trial_positions
from akv.system.contract import ModelError

Parents = Mapping[nn.Module, nn.Module]


class _Captured(Exception):
    """Ends a module's forward pass where its attention would begin."""


def find_parents() -> Parents:
    """vLLM hands a connector the attention kernels, but not the modules around them, which apply the positions.

    This must run before vLLM freezes the heap, which hides them.
    """
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    return {child: module for module in modules for child in vars(module).get("_modules", {}).values()}


@torch.inference_mode()
def rotations_of(layers: Mapping[str, Any], parents: Parents, hidden_size: int, window_tokens: int) -> list[Rotation]:
    """Raises `ModelError` unless, in each layer, a key at position p is the key at 0 turned by p."""
    row = torch.randn(1, hidden_size, generator=torch.Generator().manual_seed(0))
    tables: dict[nn.Module, Tensor] = {}
    rotations = []
    for name, layer in layers.items():
        if getattr(layer.impl, "alibi_slopes", None) is not None:
            raise ModelError("it uses ALiBi, so its positions cannot be changed by turning keys")
        rotaries = [module for module in parents[layer].modules() if hasattr(module, "_compute_cos_sin_cache")]
        device = layer.kv_cache.device
        tables |= {rotary: frequencies_of(_table(rotary)).to(device) for rotary in rotaries if rotary not in tables}
        positions = torch.tensor(trial_positions(window_tokens), device=device)
        hidden = row.to(layer.kv_cache).repeat(len(positions), 1)
        try:
            vectors = _attention_inputs(parents[layer], layer, positions, hidden)
            rotations.append(prove([tables[rotary] for rotary in rotaries], positions, *vectors))
        except ModelError as error:
            raise ModelError(f"in {name}, {error}") from error
    if not any(len(rotation.frequencies) for rotation in rotations):
        raise ModelError("it has no rotary positions")
    return rotations


def weights_sample(layers: Iterable[Any], parents: Parents) -> str:
    """A digest of each block's norms, which are the same on every rank and under any quantization."""
    digest = hashlib.sha256()
    for layer in layers:
        for module in parents[parents[layer]].children():
            if "Norm" in type(module).__name__:
                for weight in module.parameters():
                    digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _table(rotary: Any) -> Tensor:
    """Made afresh, since the one that the model keeps is rounded to its dtype."""
    arguments: tuple[Any, ...] = ()
    if hasattr(rotary, "short_factor"):
        limit = rotary.original_max_position_embeddings
        if rotary.use_long_rope:
            raise ModelError(f"its rotary frequencies change past {limit} positions: set --max-model-len {limit}")
        arguments = limit, rotary.short_factor, 1.0
    table: Tensor = rotary._compute_cos_sin_cache(*arguments)
    return table


def _attention_inputs(module: nn.Module, layer: Any, positions: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [tokens, heads, dim]. Under latent attention, all that must not turn is value."""
    captured: list[Tensor] = []
    is_latent = hasattr(layer, "kv_lora_rank")
    names = ("q", "k_pe", "kv_c_normed") if is_latent else ("query", "key", "value")

    def capture(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
        captured.extend(arguments[name] for name in names)
        raise _Captured

    parameters = inspect.signature(module.forward).parameters
    name = next((name for name in ("positions", "position_ids") if name in parameters), None)
    if name is None or "hidden_states" not in parameters:
        raise ModelError("the attention module takes no positions, so there are no rotary positions to be found")
    with layer.register_forward_pre_hook(capture, with_kwargs=True), suppress(_Captured):
        module(hidden_states=hidden, **{name: positions})
    heads = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    queries, keys, values = (each.reshape(len(positions), n, -1) for each, n in zip(captured, heads, strict=True))
    if is_latent:
        still, queries = queries.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=-1)
        values = torch.cat([values, still.reshape(len(positions), 1, -1)], dim=-1)
    return queries, keys, values
