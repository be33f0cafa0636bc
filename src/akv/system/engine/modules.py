"""Runs a model through Transformers' own modules, with our attention plugged in."""

from typing import Any

import torch
from transformers import AttentionInterface

from akv.system.engine.architecture import window_of
from akv.system.engine.sampling import Logits
from akv.system.kernels import (
    Attend,
    Ints,
    Layout,
    Library,
    NativeAttention,
    NativeLinear,
    TorchAttention,
    TritonAttention,
)
from akv.system.request import ModelError

_WITHOUT_EFFECT = {"position_ids", "use_cache", "output_attentions", "output_router_logits"}


class Modules:
    def __init__(self, model: Any, attention: TorchAttention | NativeAttention | TritonAttention) -> None:
        AttentionInterface.register("akv", _attention)
        model.set_attn_implementation("akv")
        self._model, self._attention, self._window = model, attention, window_of(model.config)
        self._device = model.get_input_embeddings().weight.device

    @torch.inference_mode()
    def __call__(self, tokens: Ints, positions: Ints, layout: Layout, wanted_rows: Ints) -> Logits:
        ids, places, wanted = (torch.as_tensor(a, device=self._device) for a in (tokens, positions, wanted_rows))
        logits: Logits = self.logits(ids, places, self._attention.bind(layout), wanted).float().cpu().numpy()
        return logits

    def logits(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, wanted_rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The part of a step that stays on the model's device."""
        layers = []

        def attend_and_count(layer: int, *arguments: Any) -> torch.Tensor:
            layers.append(layer)
            return attend(layer, *arguments)

        output = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=0 if wanted_rows is None else wanted_rows,  # 0 keeps them all
            use_cache=False,
            akv_attend=attend_and_count,
            akv_window=self._window,
        )
        if layers != list(range(self._attention.shape.layers)):  # or entries would be overwritten, or never written
            raise ModelError("it does not attend exactly once in each layer")
        logits: torch.Tensor = output.logits[0]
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
    attention_mask: torch.Tensor | None,
    *,
    akv_attend: Attend,
    akv_window: int,
    sliding_window: int | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **options: object,
) -> tuple[torch.Tensor, None]:
    options["attention_mask"] = attention_mask  # Transformers makes none for us, so it would be the model's own
    if sliding_window and sliding_window < akv_window:
        options["sliding_window"] = sliding_window
    if unknown := [name for name, option in options.items() if option is not None and name not in _WITHOUT_EFFECT]:
        raise ModelError(f"its attention takes '{unknown[0]}', which AKV does not implement")
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return akv_attend(module.layer_idx, queries, keys, values, scaling or query.shape[-1] ** -0.5)[None], None
