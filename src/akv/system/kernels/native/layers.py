"""Reads a layer's parts off the modules that Transformers loaded, and packs them as `cpp/decoder.h` takes them."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch.nn.functional import pad

from akv.system.kernels.native.library import CLinear, CNorm, Library
from akv.system.kernels.native.linear import NativeLinear


class CDeltaRule(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("key_heads", "value_heads", "key_dim", "value_dim", "taps")),
        *((name, c_void_p) for name in ("filters", "rates", "step_biases")),
        ("norm", CNorm),
        ("state_offset", c_int64),
    )


class CMixture(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("count", "chosen", "is_renormalised")),
        ("router", CLinear),
        *((name, POINTER(CLinear)) for name in ("gate_up", "down")),
    )


class CLayer(Structure):
    _fields_ = (
        *((name, CNorm) for name in ("mixing_norm", "query_norm", "key_norm", "mlp_norm")),
        *((name, CLinear) for name in ("mixing_in", "mixing_out", "gate_up", "down")),
        ("scale", c_double),
        ("delta_rule", CDeltaRule),
        ("mixture", CMixture),
    )


def block_names(layer: Any) -> tuple[str, str]:
    """Of the module that mixes tokens, and of the feed-forward one."""
    mixing = "linear_attn" if hasattr(layer, "linear_attn") else "self_attn"
    return mixing, "mlp" if hasattr(layer, "mlp") else "shared_mlp"


class Packer:
    """Owns all that its structures point to. It keeps only copies: one tensor left in the mapped file would keep all of
    that resident.

    Where a model scales each block's output by `multiplier`, the rows are kept divided by it instead. Only the
    epsilons of the norms that read them can tell.
    """

    def __init__(self, library: Library, multiplier: float, order: Sequence[int]) -> None:
        """`order` is the element of a query's or key's head that goes to each place."""
        self._library, self._multiplier, self._order = library, multiplier, list(order)
        self._owned: list[object] = []
        self.state_bytes = 0  # of the recurrent layers so far

    def layer(self, layer: Any) -> CLayer:
        mixing, mlp = (getattr(layer, name) for name in block_names(layer))
        return CLayer(
            mixing_norm=self.row_norm(layer.input_layernorm),
            mlp_norm=self.row_norm(layer.post_attention_layernorm),
            **self._delta_rule(mixing) if hasattr(mixing, "conv1d") else self._attention(mixing),
            **self._mixture(mlp) if hasattr(mlp, "experts") else self._feed_forward(mlp),
        )

    def row_norm(self, norm: Any, scale: float = 1) -> CNorm:
        weight, epsilon = _weight_and_epsilon(norm)
        return CNorm(self._floats(weight * scale), epsilon / self._multiplier**2)

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, may_quantize: bool = True) -> CLinear:
        self._owned.append(linear := NativeLinear(self._library, weight, bias, may_quantize=may_quantize))
        return linear.c

    def _attention(self, module: Any) -> dict[str, object]:
        dim = len(self._order)
        heads = module.o_proj.weight.shape[1] // dim

        def joined(name: str) -> torch.Tensor:
            queries, keys, values = (getattr(part, name) for part in (module.q_proj, module.k_proj, module.v_proj))
            queries = queries.unflatten(0, (heads, -1))  # a head's gates, if it has any, follow its query
            parts = (
                queries[:, self._order],
                keys.unflatten(0, (-1, dim))[:, self._order],
                values[None],
                queries[:, dim:],
            )
            return torch.cat([part.flatten(0, 1) for part in parts])

        def head_norm(name: str) -> CNorm:
            if not hasattr(module, name):
                return CNorm()
            weight, epsilon = _weight_and_epsilon(getattr(module, name))
            return CNorm(self._floats(weight[self._order]), epsilon)

        return {
            "query_norm": head_norm("q_norm"),
            "key_norm": head_norm("k_norm"),
            "mixing_in": self.linear(joined("weight"), None if module.q_proj.bias is None else joined("bias")),
            "mixing_out": self.linear(module.o_proj.weight, module.o_proj.bias),
            "scale": module.scaling,
        }

    def _delta_rule(self, module: Any) -> dict[str, object]:
        if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next keeps them head by head
            both = module.in_proj_qkvz.weight.T[None], module.in_proj_ba.weight.T[None]
            parts = [part[0].flatten(1).T for part in module.fix_query_key_value_ordering(*both)]
        else:
            parts = [getattr(module, f"in_proj_{name}").weight for name in ("qkv", "z", "b", "a")]
        filters = module.conv1d.weight[:, 0].T  # [taps, channels]
        rule = CDeltaRule(
            *(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, len(filters)),
            *map(self._floats, (filters, module.A_log.float().exp(), module.dt_bias)),
            CNorm(self._floats(module.norm.weight), module.norm.variance_epsilon),
            self.state_bytes,
        )
        self.state_bytes += 4 * rule.value_heads * rule.key_dim * rule.value_dim
        self.state_bytes += filters[1:].numel() * self._library.dtype.itemsize
        mixing_in, mixing_out = self.linear(torch.cat(parts)), self.linear(module.out_proj.weight)
        return {"mixing_in": mixing_in, "mixing_out": mixing_out, "delta_rule": rule}

    def _feed_forward(self, module: Any) -> dict[str, object]:
        if hasattr(module, "input_linear"):
            gate_up, down = module.input_linear.weight, module.output_linear.weight
        else:
            gate_up, down = torch.cat([module.gate_proj.weight, module.up_proj.weight]), module.down_proj.weight
        return {"gate_up": self._gated(gate_up), "down": self.linear(down)}

    def _mixture(self, module: Any) -> dict[str, object]:
        router, experts, count = module.gate, module.experts, len(module.gate.weight)
        gate_up = (CLinear * count)(*map(self._gated, experts.gate_up_proj))
        del experts.gate_up_proj  # before the next large tensor is copied
        down = (CLinear * count)(*map(self.linear, experts.down_proj))
        self._owned += [gate_up, down]
        is_shared = hasattr(module, "shared_expert")
        scores = torch.cat([router.weight, module.shared_expert_gate.weight]) if is_shared else router.weight
        mixture = CMixture(
            count,
            router.top_k,
            getattr(router, "norm_topk_prob", True),
            self.linear(scores, may_quantize=False),  # a small error there can choose another expert
            gate_up,
            down,
        )
        return {"mixture": mixture, **(self._feed_forward(module.shared_expert) if is_shared else {})}

    def _gated(self, weight: torch.Tensor) -> CLinear:
        """From all the gates and then all the values, to a vector of each in turn: a panel then yields activations."""
        lanes, halves = self._library.lanes, weight.unflatten(0, (2, -1))
        halves = pad(halves, (0, 0, 0, -halves.shape[1] % lanes))
        return self.linear(halves.unflatten(1, (-1, lanes)).transpose(0, 1).flatten(0, 2))

    def _floats(self, tensor: torch.Tensor) -> int:
        self._owned.append(copy := tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True))
        return copy.data_ptr()


def _weight_and_epsilon(norm: Any) -> tuple[torch.Tensor, float]:
    """The norms that call it `eps` keep their weights less one."""
    return (norm.weight.float() + 1, norm.eps) if hasattr(norm, "eps") else (norm.weight.float(), norm.variance_epsilon)
