"""Sliding windows, soft-capping and sinks, in the kernels that run on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from akv.system.kernels import Layout, NativeAttention, TorchAttention
from tests.support.obvious_attention import (
    assert_attends_alike,
    gapped_positions,
    layout_over,
    obvious,
    rounds_factors,
    shape_for,
)

STORED, CAPACITY = 200, 600

SHAPES = st.builds(
    lambda sizes, **options: shape_for(*sizes, **options),
    st.sampled_from([(2, 1, 6), (3, 3, 16), (10, 2, 34)]),
    window=st.none() | st.integers(1, 300),
    softcap=st.sampled_from([None, 0.5, 50.0]),
    has_sinks=st.booleans(),
)
BATCHES = st.lists(
    st.tuples(st.sampled_from([1, 1, 2, 5, 40]), st.lists(st.sampled_from([1, 2, 16, 70, 190]), max_size=4)),
    min_size=1,
    max_size=3,
)


def check(make_attention, shape, batch, sharpness, is_rounded=False):
    """The stored entries are computed by one kernel and reach another, in other slots, as bytes: as after a restart."""
    random, generator = np.random.default_rng(shape.window or 0), torch.Generator().manual_seed(0)
    queries = torch.randn(CAPACITY, shape.heads, shape.head_dim, generator=generator)
    keys, values = torch.randn(2, CAPACITY, shape.kv_heads, shape.head_dim, generator=generator).bfloat16().float()
    computed_at, scale = gapped_positions(random, CAPACITY), sharpness * shape.head_dim**-0.5

    earlier, attention, slots = make_attention(shape), make_attention(shape), random.permutation(STORED)
    ones = np.ones(STORED, dtype=np.int64)
    alone = Layout(slots, np.column_stack([ones, ones]), np.column_stack([slots, ones, 0 * ones]), computed_at[:STORED])
    earlier.bind(alone)(1, queries[:STORED], keys[:STORED], values[:STORED], scale)
    entries = earlier.storage().read(slots)
    assert entries.shape == (STORED, attention.storage().entry_bytes)
    attention.storage().write(np.arange(STORED), entries)

    layout = layout_over(random, STORED, batch, computed_at)
    got = attention.bind(layout)(1, queries[layout.slots], keys[layout.slots], values[layout.slots], scale)
    expected = obvious(shape, layout, 1, queries[layout.slots], keys, values, computed_at, scale)
    assert_attends_alike(got, expected, sharpness, is_rounded)


@settings(max_examples=30)
@given(SHAPES, BATCHES, st.sampled_from([1, 60]))
@example(shape_for(4, 2, 16, 13, 2.0, True), [(1, [70, 2]), (40, [16, 1])], 1)
def test_torch_attention_equals_the_obvious(shape, batch, sharpness):
    check(lambda shape: TorchAttention(shape, CAPACITY, torch.float32), shape, batch, sharpness)


@settings(max_examples=20)
@given(SHAPES, BATCHES, st.sampled_from([1, 60]))
@example(shape_for(4, 2, 16, 13, 2.0, True), [(1, [70, 2]), (2, [190]), (40, [16, 1])], 1)
@example(shape_for(7, 1, 6, 150, 2.0, True), [(130, [190, 70])], 1)  # a row's heads fall in two groups of columns
def test_native_attention_equals_the_obvious(library, shape, batch, sharpness):
    check(lambda shape: NativeAttention(library, shape, CAPACITY), shape, batch, sharpness, rounds_factors(library))


@pytest.mark.parametrize("sizes", [(2, 1, 512), (200, 1, 6)])
def test_native_attention_takes_large_heads_and_large_groups(library, sizes):
    shape = shape_for(*sizes, window=70, softcap=5.0, has_sinks=True)
    check(
        lambda shape: NativeAttention(library, shape, CAPACITY),
        shape,
        [(1, [70, 16]), (14, [2, 70])],
        1,
        rounds_factors(library),
    )
