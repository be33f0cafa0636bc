"""Runs a model through Transformers' own modules, with our attention plugged in."""

from typing import Any

import torch
from transformers import AttentionInterface

from akv.system.engine.request import ModelError
from akv.system.engine.sampling import Logits
from akv.system.kernels import Attend, Ints, Layout, Library, NativeAttention, NativeLinear, TorchAttention

_WITHOUT_EFFECT = {"position_ids", "use_cache", "output_attentions", "output_router_logits", "sliding_window"}


class Modules:
    def __init__(self, model: Any, attention: TorchAttention | NativeAttention) -> None:
        AttentionInterface.register("akv", _attention)
        model.set_attn_implementation("akv")
        self._model, self._attention = model, attention

    @torch.inference_mode()
    def __call__(self, tokens: Ints, positions: Ints, layout: Layout, wanted_rows: Ints) -> Logits:
        output = self._model(
            input_ids=torch.from_numpy(tokens)[None],
            position_ids=torch.from_numpy(positions)[None],
            logits_to_keep=torch.from_numpy(wanted_rows),
            use_cache=False,
            akv_attend=self._attention.bind(layout),
        )
        logits: Logits = output.logits[0].float().numpy()
        return logits


def use_native_linears(model: torch.nn.Module, library: Library) -> None:
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        linear: Any = model.get_submodule(name)
        model.set_submodule(name, NativeLinear(library, linear.weight, linear.bias))


def _attention(
    module: Any,
    query: torch.Tensor,  # [1, heads, rows, head_dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    akv_attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    **options: object,
) -> tuple[torch.Tensor, None]:
    # A sliding window that would matter has been refused already, from the config.
    if unknown := [name for name, option in options.items() if option is not None and name not in _WITHOUT_EFFECT]:
        raise ModelError(f"its attention takes '{unknown[0]}', which AKV does not implement")
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return akv_attend(module.layer_idx, queries, keys, values, scaling or query.shape[-1] ** -0.5)[None], None
