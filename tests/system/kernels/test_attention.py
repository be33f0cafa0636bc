import numpy as np
import pytest
import torch

from akv.system.kernels import AttentionShape, Layout, NativeAttention, TorchAttention
from tests.support.obvious_attention import assert_attends_alike, rounds_factors

CAPACITY = 1500
SHAPES = [(9, 3, 64), (4, 4, 16), (8, 1, 128), (10, 2, 80), (2, 1, 6)]


def random_layout(random, row_counts):
    """Each segment has earlier extents anywhere in the first 1,000 slots, and its own rows in fresh ones."""
    slots, segments, extents = [], [], []
    for rows in row_counts:
        lengths = random.choice([1, 2, 7, 64, 150], size=random.integers(0, 8))
        earlier = [(random.integers(1000 - n), n, random.choice([0, 0, -1, -37, -5000])) for n in lengths]
        first, cut = 1000 + len(slots), rows // 2
        own = [(first + rows - cut, cut, 0), (first, rows - cut, 0)][cut == 0 :]
        slots += [start + i for start, length, _ in own for i in range(length)]
        segments.append((rows, len(earlier) + len(own)))
        extents += earlier + own
    return Layout(np.array(slots), np.array(segments), np.array(extents))


def obvious(shape, layout, queries, keys, values, scale):
    """One row at a time, in float64, turning the keys. `keys` and `values` are by slot."""
    out, extents, sharing = [], iter(layout.extents.tolist()), shape.heads // shape.kv_heads
    for rows, count in layout.segments:
        seen = [
            (first + i, shift) for first, length, shift in (next(extents) for _ in range(count)) for i in range(length)
        ]
        slots, shifts = torch.tensor(seen).T
        angles = shifts[:, None, None] * torch.from_numpy(shape.frequencies)
        turned = torch.complex(*keys[slots].double().chunk(2, dim=-1)) * torch.exp(1j * angles)
        k = torch.cat([turned.real, turned.imag], dim=-1).repeat_interleave(sharing, dim=1)
        v = values[slots].double().repeat_interleave(sharing, dim=1)
        for stop in range(len(seen) - rows + 1, len(seen) + 1):
            weights = (scale * (k[:stop] * queries[len(out)]).sum(-1)).softmax(0)
            out.append((weights[..., None] * v[:stop]).sum(0))
    return torch.stack(out).float()


def check_against_obvious(make_attention, heads, kv_heads, head_dim, sharpness, is_rounded=False):
    random, generator = np.random.default_rng(head_dim), torch.Generator().manual_seed(head_dim)
    shape = AttentionShape(2, heads, kv_heads, head_dim, 10000.0 ** -np.linspace(0, 1, head_dim // 2))
    attention, scale = make_attention(shape), sharpness * head_dim**-0.5
    queries = torch.randn(CAPACITY, heads, head_dim, generator=generator)
    keys, values = torch.randn(2, CAPACITY, kv_heads, head_dim, generator=generator).bfloat16().float()
    slots = np.arange(1000)
    fill = Layout(slots, np.ones((1000, 2), dtype=np.int64), np.array([(slot, 1, 0) for slot in slots]))
    attention.bind(fill)(1, queries[:1000], keys[:1000], values[:1000], scale)
    for row_counts in ([1], [1, 1, 1], [2, 3, 5], [17], [1, 130, 4, 1]):
        layout = random_layout(random, row_counts)
        got = attention.bind(layout)(1, queries[layout.slots], keys[layout.slots], values[layout.slots], scale)
        expected = obvious(shape, layout, queries[layout.slots], keys, values, scale)
        assert_attends_alike(got, expected, sharpness, is_rounded)


@pytest.mark.parametrize("sharpness", [1, 60])
@pytest.mark.parametrize("sizes", SHAPES)
def test_native_attention_equals_turning_the_keys(library, sizes, sharpness):
    check_against_obvious(
        lambda shape: NativeAttention(library, shape, CAPACITY), *sizes, sharpness, rounds_factors(library)
    )


@pytest.mark.parametrize("sizes", SHAPES)
def test_torch_attention_equals_turning_the_keys(sizes):
    check_against_obvious(lambda shape: TorchAttention(shape, CAPACITY, torch.float32), *sizes, 1)
