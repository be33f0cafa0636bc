"""Linear layers on the C++ kernel, and any mixture of experts that follows Transformers' interface for them."""

from typing import Any

import torch
from torch.nn.functional import pad

from akv.system.kernels.native.library import CLinear, Library, return_freed_memory


class NativeLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear`, with the weights packed for the C++ kernel."""

    def __init__(
        self, library: Library, weight: torch.Tensor, bias: torch.Tensor | None = None, *, may_quantize: bool = True
    ) -> None:
        super().__init__()
        self._library = library
        weight = weight.detach().to(library.dtype).contiguous()
        form = (*weight.shape, may_quantize and library.quantize == "int8")
        self._panels = library.arena.take(library.c.akv_packed_bytes(library.threads, weight.data_ptr(), *form))
        library.c.akv_pack(library.threads, weight.data_ptr(), *form, self._panels.data_ptr())
        self._bias = None if bias is None else pad(bias.detach().float(), (0, 2 * library.lanes))
        self.c = CLinear(self._panels.data_ptr(), None if self._bias is None else self._bias.data_ptr(), *form)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.c.inputs).float().contiguous()
        y = torch.empty(len(rows), self.c.outputs)
        self._library.c.akv_linear(self._library.threads, self.c, rows.data_ptr(), len(rows), y.data_ptr())
        return y.to(x.dtype).view(*x.shape[:-1], self.c.outputs)


def use_native_linears(model: torch.nn.Module, library: Library) -> None:
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        linear: Any = model.get_submodule(name)
        model.set_submodule(name, NativeLinear(library, linear.weight, linear.bias))


def use_native_experts(model: torch.nn.Module, library: Library) -> None:
    """Takes the experts' weights from the model, one tensor at a time. Forms that it does not know stay on torch."""
    for module in model.modules():
        if packs_natively(module):
            # The module stays, since its gating differs from family to family.
            module.forward = _Experts(library, module).forward
    return_freed_memory()


def packs_natively(module: Any) -> bool:
    if not getattr(module, "has_gate", False) or not hasattr(type(module).forward, "__wrapped__"):
        return False  # the interface sets that flag, and wraps the forward that it may stand in for
    names = {"gate_up_proj", "down_proj"} | ({"gate_up_proj_bias", "down_proj_bias"} if module.has_bias else set())
    tensors = module.state_dict()
    is_plain = all(tensor.dtype in (torch.bfloat16, torch.float32) for tensor in tensors.values())
    return is_plain and tensors.keys() == names and not module.has_post_expert_norm


class _Experts:
    def __init__(self, library: Library, module: Any) -> None:
        self._gate_up = _Projection(library, module, "gate_up_proj")
        self._gate = module._apply_gate
        self._down = _Projection(library, module, "down_proj")

    def forward(
        self,
        hidden_states: torch.Tensor,  # [rows, hidden]
        top_k_index: torch.Tensor,  # [rows, choices of a row]
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        rows, count = top_k_index.shape
        choices = top_k_index.long().contiguous()
        outputs = self._down(self._gate(self._gate_up(hidden_states, choices, count)), choices, 1)
        mixed: torch.Tensor = top_k_weights.float()[:, None] @ outputs.unflatten(0, (rows, count))
        return mixed[:, 0].to(hidden_states.dtype)


class _Projection:
    """One linear layer for each expert."""

    def __init__(self, library: Library, module: Any, name: str) -> None:
        weights = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
        self._library = library
        self._linears = [NativeLinear(library, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        self._c = (CLinear * len(weights))(*(linear.c for linear in self._linears))
        delattr(module, name)
        if module.has_bias:
            delattr(module, f"{name}_bias")

    def __call__(self, x: torch.Tensor, choices: torch.Tensor, choices_per_row: int) -> torch.Tensor:
        """[choices, outputs], in float32."""
        count, library = choices.numel(), self._library
        x = x.float().reshape(count // choices_per_row, self._c[0].inputs).contiguous()
        y = torch.empty(count, self._c[0].outputs)
        library.c.akv_experts(
            library.threads,
            self._c,
            len(self._c),
            choices.data_ptr(),
            count,
            x.data_ptr(),
            choices_per_row,
            y.data_ptr(),
        )
        return y
