"""A model's whole step as one native call, made from the modules that Transformers loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_double, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.system.kernels.layout import Carry, Ints, Layout
from akv.system.kernels.native.attention import NativeAttention
from akv.system.kernels.native.layers import CLayer, Packer, block_names
from akv.system.kernels.native.library import CLinear, CNorm, Library, return_freed_memory

# These are named because a check on a few tokens cannot show that a model has no rule for rare ones, such as a clamp.
_PLAIN = ("llama", "mistral", "qwen2", "qwen3")
_WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe")
_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")

_Watch = CFUNCTYPE(None, c_int64, POINTER(c_float), c_int64)


class CDecoder(Structure):
    _fields_ = (
        ("layers", POINTER(CLayer)),
        ("layer_count", c_int64),
        ("embedding", c_void_p),
        ("embedding_scale", c_double),
        ("final_norm", CNorm),
        ("head", CLinear),
        ("watch", _Watch),
    )


class CCarry(Structure):
    _fields_ = (("first_row", c_int64), ("rows", c_int64), ("before", c_void_p), ("after", c_void_p))


class CStates(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("capacity", "cell_bytes", "slot_count")),
        ("carries", POINTER(CCarry)),
        ("carry_count", c_int64),
    )


class NativeDecoder:
    """A hybrid's states are read and written where they lie in the cache, in an order that is this kernel's own."""

    @staticmethod
    def supports(config: Any) -> bool:
        if config.model_type == "granitemoehybrid":
            is_known = not config.num_local_experts and set(config.layer_types) == {"full_attention"}
        else:
            is_known = config.model_type in (*_PLAIN, "granite", *_WITH_EXPERTS, *_HYBRIDS)
        return is_known and config.hidden_act == "silu" and not getattr(config, "mlp_bias", False)

    @classmethod
    def is_plain(cls, config: Any) -> bool:
        """Whether it is supported, and has nothing but attention and one feed-forward network."""
        return config.model_type in _PLAIN and cls.supports(config)

    @torch.no_grad()
    def __init__(
        self, library: Library, model: Any, attention: NativeAttention, order: Sequence[int] | None = None
    ) -> None:
        """Takes the model's layers from it one by one, so that the weights are never in memory twice.

        `order` is the element of a key that goes to each place, if they do not stay as they are.
        """
        self._library, self._attention = library, attention
        body, config, shape = model.model, model.config, attention.shape
        scales = config if config.model_type.startswith("granite") else None  # other families ignore these keys
        multiplier = getattr(scales, "residual_multiplier", 1)
        self._packer = packer = Packer(library, multiplier, order or range(shape.head_dim))
        magnitude = body.rotary_emb.attention_scaling if body.rotary_emb else 1
        self._magnitudes = np.tile(np.where(shape.frequencies, magnitude, 1), 2).astype(np.float32)
        self._entries = attention.storage().parts[0]  # [slots, pieces, words]
        self._embedding = body.embed_tokens.weight.clone(memory_format=torch.contiguous_format)
        self._blocks = [f"model.layers.{n}.{name}" for n, each in enumerate(body.layers) for name in block_names(each)]
        layers = (CLayer * len(body.layers))()
        for number in range(len(layers)):
            layers[number] = packer.layer(layer := body.layers.pop(0))
            layer.to("meta")  # others may still hold its modules
            return_freed_memory()
        self._c = CDecoder(
            layers,
            len(layers),
            self._embedding.data_ptr(),
            getattr(scales, "embedding_multiplier", 1) / multiplier,
            packer.row_norm(body.norm, 1 / getattr(scales, "logits_scaling", 1)),
            packer.linear(model.lm_head.weight),
        )
        return_freed_memory()

    def __call__(self, tokens: Ints, positions: Ints, layout: Layout, wanted_rows: Ints) -> NDArray[np.float32]:
        turns = self._attention.shape.turns(positions) * self._magnitudes
        logits = np.empty((len(wanted_rows), self._c.head.outputs), dtype=np.float32)
        self._library.c.akv_decode(
            self._library.threads,
            byref(self._c),
            self._attention.c,
            self._attention.describe(layout),
            byref(self._states(layout.carries) if self._packer.state_bytes else CStates()),
            tokens.ctypes.data,
            turns.ctypes.data,
            wanted_rows.ctypes.data,
            len(wanted_rows),
            logits.ctypes.data,
        )
        return logits

    @contextmanager
    def watching(self, see: Callable[[str, torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """`see` is given each block's name in Transformers and its output, [rows, hidden], and says what to use."""
        errors = []

        def watch(block: int, numbers: Any, rows: int) -> None:
            try:
                output = torch.from_numpy(np.ctypeslib.as_array(numbers, (rows, self._c.head.inputs)))
                output.copy_(see(self._blocks[block], output))
            except BaseException as error:  # which cannot pass through C++
                errors.append(error)

        self._c.watch = _Watch(watch)
        try:
            yield
        finally:
            self._c.watch = _Watch()
        if errors:
            raise errors[0]

    def _states(self, carries: Sequence[Carry]) -> CStates:
        (capacity, pieces, words), slot_count = self._entries.shape, len(carries[0].after)
        if 4 * words * pieces * slot_count < self._packer.state_bytes:
            raise ValueError(f"a recurrent state of {self._packer.state_bytes} bytes does not fit {slot_count} slots")
        states = CStates(self._entries.data_ptr(), capacity, 4 * words, slot_count, (CCarry * len(carries))())
        states.carry_count, states.arrays, first_row = len(carries), [], 0
        for number, carry in enumerate(carries):
            before, after = (np.ascontiguousarray(slots, np.int64) for slots in (carry.before, carry.after))
            states.arrays += [before, after]  # they must live as long as the pointers to them
            start = before.ctypes.data if len(before) else None
            states.carries[number] = CCarry(first_row, carry.rows, start, after.ctypes.data)
            first_row += carry.rows
        return states
