"""Attention done the slow way, and batches to try it on."""

import numpy as np
import torch

from akv.system.kernels import AttentionShape, Layout


def shape_for(heads, kv_heads, head_dim, window=None, softcap=None, has_sinks=False):
    sinks = 3 * np.random.default_rng(heads).standard_normal((2, heads), dtype=np.float32) if has_sinks else None
    frequencies = 10000.0 ** -np.linspace(0, 1, head_dim // 2)
    return AttentionShape(2, heads, kv_heads, head_dim, frequencies, window, softcap, sinks)


def rounds_factors(library):
    """Whether its attention rounds queries and weights to bfloat16, for the dot product."""
    return library.level.endswith("BF16")


def assert_attends_alike(got, expected, sharpness, is_rounded):
    """A rounded score is off by a share of its size. At sharpness 1, losing one key of 2,000 would still show."""
    if is_rounded:
        errors, sizes = ((rows.flatten(1).norm(dim=1)) for rows in (got - expected, expected))
        assert (errors <= 0.012 * sharpness**0.75 * sizes + 1e-6).all(), (errors / sizes).max()
    else:
        torch.testing.assert_close(got, expected, atol=1e-5 * sharpness, rtol=0)


def gapped_positions(random, count):
    """Far out, so that shifts are large, and with gaps, as neighbouring slots may have."""
    return 3_000_000 + random.choice([1, 1, 1, 4], count).cumsum()


def layout_over(random, stored, segments, computed_at):
    """A segment is (rows, lengths of extents). It sees extents among the first `stored` slots, moved by any distance
    and with gaps between them, and then its own rows, whose positions go into `computed_at`."""
    slots, positions, counts, extents = [], [], [], []
    for rows, lengths in segments:
        position, first_extent = 0, len(extents)
        for length in lengths:
            first = random.integers(stored - length)
            shift = position + random.choice([0, 9]) - computed_at[first]
            extents.append((first, length, shift))
            position = computed_at[first + length - 1] + shift + 1
        first, cut = stored + len(slots), rows // 2
        own = [(first + rows - cut, cut, 0), (first, rows - cut, 0)][cut == 0 :]
        slots += [start + i for start, length, _ in own for i in range(length)]
        positions += range(start := position + random.choice([0, 0, 9]), start + rows)
        extents += own
        counts.append((rows, len(extents) - first_extent))
    computed_at[slots] = positions
    return Layout(*map(np.array, (slots, counts, extents, positions)))


def obvious(shape, layout, layer, queries, keys, values, computed_at, scale):
    """One row at a time, in float64, turning the keys. `keys`, `values` and `computed_at` are by slot."""
    out, extents, sharing = [], iter(layout.extents.tolist()), shape.heads // shape.kv_heads
    sinks = torch.full([shape.heads], -torch.inf) if shape.sinks is None else torch.from_numpy(shape.sinks[layer])
    for rows, count in layout.segments:
        seen = [(first + i, shift) for first, n, shift in (next(extents) for _ in range(count)) for i in range(n)]
        slots, shifts = torch.tensor(seen).T
        positions = torch.from_numpy(computed_at)[slots] + shifts
        angles = shifts[:, None, None] * torch.from_numpy(shape.frequencies)
        turned = torch.complex(*keys[slots].double().chunk(2, dim=-1)) * torch.exp(1j * angles)
        k = torch.cat([turned.real, turned.imag], dim=-1).repeat_interleave(sharing, dim=1)
        v = values[slots].double().repeat_interleave(sharing, dim=1)
        for own in range(len(seen) - rows, len(seen)):
            distances = positions[own] - positions
            visible = (distances >= 0) & (distances < (shape.window or 10**9))
            scores = scale * (k[visible] * queries[len(out)]).sum(-1)
            if shape.softcap:
                scores = shape.softcap * torch.tanh(scores / shape.softcap)
            weights = torch.cat([scores, sinks[None]]).softmax(0)[:-1]
            out.append((weights[..., None] * v[visible]).sum(0))
    return torch.stack(out).float()
