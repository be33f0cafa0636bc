"""What a model's attention is, and the proof at load that we compute it as Transformers does.

No architecture is trusted by its name.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from akv.system.engine.runner import Forward
from akv.system.kernels import AttentionShape, Layout, rotate
from akv.system.request import ModelError

PROBE_TOKENS = 16


def window_of(config: Any) -> int:
    """How many positions the model has. Refuses what the config alone rules out, before weights are downloaded."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in rope or getattr(config, "alibi", False):
        raise ModelError("AKV needs a text model with one rotary position embedding (RoPE) for all its layers")
    window: int = config.max_position_embeddings
    if rope.get("rope_type") == "longrope":  # beyond this its frequencies change with the length
        window = rope["original_max_position_embeddings"]
    elif rope.get("rope_type") == "yarn" and rope.get("factor"):  # users add it to a config and change nothing else
        window = max(window, int(rope["original_max_position_embeddings"] * rope["factor"]))
    sliding = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if sliding else "full_attention"])
    kinds -= {"full_attention", "sliding_attention"} if sliding and sliding >= window else {"full_attention"}
    if kinds:
        raise ModelError(f"it has {min(kinds)} layers, and AKV runs only full attention")
    return window


@torch.inference_mode()
def shape_of(model: Any, window: int) -> AttentionShape:
    """Checks in every layer that a key computed at position d is the key at position 0, turned by d."""
    distance = min(window - 1, 1000)
    # A lone token attends only to itself, so its position changes nothing in any layer but the turn of its key.
    at_zero, at_distance = (_keys_of_lone_token(model, position) for position in (0, distance))
    kv_heads, head_dim = at_zero[0].shape
    frequencies = model.base_model.rotary_emb.inv_freq.double().cpu().numpy()
    if 2 * len(frequencies) != head_dim:
        raise ModelError("only a part of each key is rotary, which AKV does not implement")
    shape = AttentionShape(len(at_zero), model.config.num_attention_heads, kv_heads, head_dim, frequencies)

    turns = torch.from_numpy(shape.turns(np.array([distance])))
    tolerance = 1e-3 if model.dtype == torch.float32 else 3e-2
    for layer, (start, moved) in enumerate(zip(at_zero, at_distance, strict=True)):
        pair_lengths = torch.hypot(*start.chunk(2, dim=-1)).repeat(1, 2)
        if not ((rotate(start, turns) - moved).abs() <= tolerance * pair_lengths).all():
            raise ModelError(f"the keys of layer {layer} do not turn with position as AKV would turn them")
    return shape


def _keys_of_lone_token(model: Any, position: int) -> list[torch.Tensor]:
    ids, positions = (torch.tensor([[n]], device=model.device) for n in (model.config.vocab_size // 2, position))
    cache = model.base_model(input_ids=ids, position_ids=positions, use_cache=True)[1]
    return [layer.keys[0, :, 0].float().cpu() for layer in cache.layers]


class Probe:
    """Transformers' own logits for a few tokens, taken before we replace any part of the model."""

    @torch.inference_mode()
    def __init__(self, model: Any, *, quantized: bool = False) -> None:
        self._tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=PROBE_TOKENS)
        ids = torch.as_tensor(self._tokens, device=model.device)
        self._logits = model(ids[None], use_cache=False).logits[0].float().cpu().numpy()
        self._tolerance = 1e-3 if model.dtype == torch.float32 and not quantized else 0.2

    def check(self, forward: Forward) -> None:
        """Runs a prefill, and then the last three tokens one by one and as a batch, so that every kernel runs."""
        stops = range(PROBE_TOKENS - 3, PROBE_TOKENS + 1)
        steps = []
        for start, stop in pairwise([0, *stops]):
            indices = np.arange(start, stop)
            layout = Layout(indices, np.array([(len(indices), 1)]), np.array([(0, stop, 0)]), indices)
            steps.append(forward(self._tokens[indices], indices, layout, indices - start))
        last = np.arange(stops[0], PROBE_TOKENS)
        batch = Layout(last, np.array([(1, 1)] * len(last)), np.array([(0, index + 1, 0) for index in last]), last)
        logits = np.concatenate([*steps, forward(self._tokens[last], last, batch, last - last[0])])
        expected = np.concatenate([self._logits, self._logits[last]])
        # Medians, since in bfloat16 Transformers' own logits can be far off at a position or two, the first above all.
        errors = (logits - expected).std(axis=1) / expected.std(axis=1)
        if not all(np.median(part) <= self._tolerance for part in np.split(errors, [stops[0], PROBE_TOKENS])):
            raise ModelError(f"AKV's logits differ from Transformers' own by up to {errors.max():.1%} of their spread")
