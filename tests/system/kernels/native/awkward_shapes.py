"""Drives the C++ kernels at shapes that fit no vector or tile, for `test_sanitizers.py` to run under a sanitizer.

Usage: awkward_shapes.py DTYPE FLAG... It does without Transformers, whose import is slow under a sanitizer.
"""

import copy
import itertools
import os
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace as Module

import numpy as np
import torch

from akv.system.kernels import AttentionShape, Layout, Library, NativeAttention, NativeDecoder, NativeLinear
from akv.system.kernels.layout import Carry
from akv.system.kernels.native.linear import _Projection
from tests.support.obvious_attention import gapped_positions, layout_over, shape_for

EARLIER_SLOTS = 700
BATCHES = ([1], [1, 1, 1], [2, 3, 5, 12], [17], [1, 67, 4, 1])


def linear(library, rows, outputs, inputs):
    weight, bias, x = (
        torch.randn(outputs, inputs),
        torch.randn(outputs) if rows % 2 else None,
        torch.randn(rows, inputs),
    )
    return NativeLinear(library, weight, bias)(x)


def experts(library, rows, outputs, inputs):
    module = Module(up=torch.randn(3, outputs, inputs), up_bias=torch.randn(3, outputs), is_transposed=False)
    module.has_bias = rows % 2
    choices = torch.randint(-1, 4, (rows, 2))  # some of no expert
    return _Projection(library, module, "up")(torch.randn(rows, inputs), choices, 2)


def attention(library, row_counts, heads, kv_heads, head_dim):
    rows = sum(row_counts)
    attend = NativeAttention(library, shape_of(heads, kv_heads, head_dim), EARLIER_SLOTS + rows).bind(
        layout(row_counts)
    )
    queries, keys, values = (torch.randn(rows, count, head_dim) for count in (heads, kv_heads, kv_heads))
    return torch.stack([attend(layer, queries, keys, values, head_dim**-0.5) for layer in (0, 1)])


def attention_with_options(library, row_counts, heads, kv_heads, head_dim, window):
    random, rows = np.random.default_rng(row_counts), sum(row_counts)
    shape = shape_for(heads, kv_heads, head_dim, window, softcap=3.0, has_sinks=True)
    kernel = NativeAttention(library, shape, EARLIER_SLOTS + rows)
    kernel._window.computed_at[:] = computed_at = gapped_positions(random, EARLIER_SLOTS + rows)
    batch = [(count, [300, 1, 17, 65]) for count in row_counts]
    attend = kernel.bind(layout_over(random, EARLIER_SLOTS, batch, computed_at))
    return attend(1, *(torch.randn(rows, count, head_dim) for count in (heads, kv_heads, kv_heads)), head_dim**-0.5)


def decoder(library, row_counts, heads, kv_heads, head_dim, hidden, inner, vocabulary):
    def projection(outputs, inputs, has_bias=False):
        weight = torch.randn(outputs, inputs).to(library.dtype)
        return Module(weight=weight, bias=torch.randn(outputs) if has_bias else None)

    def norm(size):
        return Module(weight=torch.randn(size), variance_epsilon=1e-5)

    def mlp():
        gate, up, down = projection(inner, hidden), projection(inner, hidden), projection(hidden, inner)
        return Module(gate_proj=gate, up_proj=up, down_proj=down)

    def mixture():
        return Module(
            gate=Module(weight=torch.randn(3, hidden), top_k=2),
            experts=Module(gate_up_proj=torch.randn(3, 2 * inner, hidden), down_proj=torch.randn(3, hidden, inner)),
            shared_expert=mlp(),
            shared_expert_gate=projection(1, hidden),
        )

    def attending(is_qwen):
        counts = {"q_proj": heads * (1 + is_qwen), "k_proj": kv_heads, "v_proj": kv_heads}
        parts = {name: projection(count * head_dim, hidden, is_qwen) for name, count in counts.items()}
        parts |= {"q_norm": norm(head_dim), "k_norm": norm(head_dim)} if is_qwen else {}
        return Module(**parts, o_proj=projection(hidden, heads * head_dim, is_qwen), scaling=0.3)

    def recurrent():
        channels = 2 * kv_heads * head_dim + heads * inner
        sizes = {"qkv": channels, "z": heads * inner, "b": heads, "a": heads}
        return Module(
            **{f"in_proj_{name}": projection(size, hidden) for name, size in sizes.items()},
            **{"num_k_heads": kv_heads, "num_v_heads": heads, "head_k_dim": head_dim, "head_v_dim": inner},
            conv1d=Module(weight=torch.randn(channels, 1, heads)),
            A_log=torch.randn(heads),
            dt_bias=torch.randn(heads),
            norm=norm(inner),
            out_proj=projection(hidden, heads * inner),
        )

    def layer(**blocks):
        return Module(**blocks, input_layernorm=norm(hidden), post_attention_layernorm=norm(hidden), to=lambda _: None)

    layers = [
        layer(self_attn=attending(False), mlp=mlp()),
        layer(linear_attn=recurrent(), mlp=mlp()),
        layer(self_attn=attending(True), mlp=mixture()),
    ]
    body = Module(
        rotary_emb=Module(attention_scaling=1.0),
        embed_tokens=projection(vocabulary, hidden),
        layers=layers if len(row_counts) == 1 else [layers[0], layers[2], layers[1]],
        norm=norm(hidden),
    )
    rows, state_slots = sum(row_counts), 100
    capacity = EARLIER_SLOTS + rows + state_slots * len(row_counts)
    entries = NativeAttention(library, shape_of(heads, kv_heads, head_dim), capacity)
    model = Module(model=body, lm_head=projection(vocabulary, hidden), config=Module(model_type="llama"))
    step = NativeDecoder(library, model, entries)
    states = np.arange(EARLIER_SLOTS + rows, capacity).reshape(-1, state_slots)
    carries = [
        Carry(count, state[: state_slots * (count % 2)], state) for count, state in zip(row_counts, states, strict=True)
    ]
    tokens, batch = np.resize([vocabulary - 1, 0], rows), replace(layout(row_counts), carries=carries)
    choices = (np.cumsum(row_counts) - 1, np.arange(0), np.arange(rows))
    return np.concatenate([step(tokens, np.arange(rows), batch, wanted) for wanted in choices])


def shape_of(heads, kv_heads, head_dim):
    return AttentionShape(2, heads, kv_heads, head_dim, 10000.0 ** -np.linspace(0, 1, head_dim // 2))


def layout(row_counts):
    """Segments of up to 40 extents. The first slot is read, and the last is written and read."""
    random, segments, extents, first = np.random.default_rng(row_counts), [], [], EARLIER_SLOTS
    for number, rows in enumerate(row_counts):
        lengths = random.choice([1, 1, 2, 7, 17, 65], size=(40, 0, 3)[number % 3])
        earlier = [(random.integers(EARLIER_SLOTS - n), n, random.choice([0, -1, -37, -5000])) for n in lengths]
        earlier += [(0, EARLIER_SLOTS - 3, -2)] if number == 0 else []
        extents += [*earlier, (first, rows, 0)]
        segments.append((rows, len(earlier) + 1))
        first += rows
    return Layout(np.arange(EARLIER_SLOTS, first), np.array(segments), np.array(extents))


def cases():
    for quantize in None, "int8":
        sizes = [(1, 1), (3, 5), (17, 63), (33, 65), (64, 128), (70, 193), (5, 1031)]
        for rows, size in itertools.product((1, 2, 3, 5, 7, 13, 67), sizes):
            yield linear, quantize, (rows, *size)
        for rows, size in itertools.product((0, 1, 5, 150), sizes[::2]):
            yield experts, quantize, (rows, *size)
        models = [(1, 1, 2, 3, 1, 1), (3, 1, 6, 17, 33, 35), (4, 2, 34, 65, 70, 131)]
        for row_counts, model in itertools.product(BATCHES, models):
            yield decoder, quantize, (row_counts, *model)
    for row_counts, heads in itertools.product(BATCHES, [(1, 1, 2), (9, 3, 64), (7, 1, 18), (2, 2, 80), (17, 1, 128)]):
        yield attention, None, (row_counts, *heads)
    for row_counts, heads in itertools.product(BATCHES, [(1, 1, 2, 1), (7, 1, 18, 333), (2, 2, 512, 65)]):
        yield attention_with_options, None, (row_counts, *heads)


def run_alone(loaded, kernel, quantize, sizes, threads):
    """On new threads, because a thread's scratch memory only grows, and room to spare would hide an overrun."""
    library, results = copy.copy(loaded), []
    library.quantize, library.threads = quantize, loaded.c.akv_start_threads(threads)
    thread = threading.Thread(target=lambda: results.append(kernel(library, *sizes)))
    thread.start()
    thread.join()
    loaded.c.akv_stop_threads(library.threads)
    assert np.isfinite(np.asarray(results[0])).all()


def main(dtype, *flags):
    os.environ.pop("LD_PRELOAD", None)  # the compiler is asked for its version
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loaded = Library(getattr(torch, dtype), threads=1, flags=flags)
    # The arena cuts buffers from mapped slabs, in which the sanitizer sees no edges.
    loaded.arena = Module(take=lambda size_bytes: torch.zeros(size_bytes, dtype=torch.uint8))
    for number, (kernel, quantize, sizes) in enumerate(cases()):
        print(kernel.__name__, quantize, sizes, flush=True)
        run_alone(loaded, kernel, quantize, sizes, threads=1 + 2 * (number % 2))
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
