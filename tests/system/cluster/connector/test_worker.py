"""The worker's side, on stand-ins for vLLM's modules with the layouts and rotary schemes that it may meet."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from akv.system.cluster.connector import survey
from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.courier import Courier, Order
from akv.system.cluster.connector.ledger import Copy, StateCopy
from akv.system.cluster.connector.pages import LatentPages, Pages
from akv.system.cluster.connector.states import StateLayer, States
from akv.system.contract import ModelError

HEADS, DIM, BLOCKS, BLOCK_TOKENS, HIDDEN, WINDOW = 2, 8, 6, 16, 12, 5000


class Kernel(nn.Module):
    num_heads = num_kv_heads = HEADS
    head_size = head_size_v = DIM

    def __init__(self, layout, dtype):
        super().__init__()
        self.layout, self.impl = layout, SimpleNamespace(do_kv_cache_update=self.write, alibi_slopes=None)
        self.tokens = BLOCK_TOKENS // 4 if layout == "small blocks" else BLOCK_TOKENS
        blocks = BLOCKS * BLOCK_TOKENS // self.tokens
        self.kv_cache = torch.zeros(blocks, HEADS, self.tokens, 2 * DIM, dtype=dtype)
        if layout == "strided":  # token-major, and sharing each block's memory with another layer
            self.kv_cache = torch.zeros(blocks, 2, self.tokens, HEADS, 2 * DIM, dtype=dtype)[:, 1].transpose(1, 2)

    def write(self, layer, keys, values, cache, slots):
        for slot, key, value in zip(slots.tolist(), keys, values, strict=True):
            block, offset = cache[slot // self.tokens], slot % self.tokens
            if self.layout == "transposed keys":
                halves = block.view(HEADS, 2, -1)
                halves[:, 0].view(HEADS, DIM, -1)[:, :, offset] = key
                halves[:, 1].view(HEADS, -1, DIM)[:, offset] = value
            else:
                block[:, offset] = torch.cat([key, value], dim=-1) * (0.5 if self.layout == "scaling" else 1)

    def forward(self, query, key, value):
        raise AssertionError("attention must not run")


class Rotary(nn.Module):
    def __init__(self, pairs=DIM // 2, interleaved=False, slowed=1.0, magnitude=1.0):
        super().__init__()
        self.frequencies = 100.0 ** -(torch.arange(pairs) / pairs) / slowed
        self.pairs = [(2 * n, 2 * n + 1) if interleaved else (n, pairs + n) for n in range(pairs)]
        self.magnitude = magnitude

    def _compute_cos_sin_cache(self):
        angles = torch.outer(torch.arange(WINDOW), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude

    def forward(self, positions, vectors):
        turned = vectors.clone()
        for frequency, (a, b) in zip(self.frequencies, self.pairs, strict=True):
            number = torch.complex(vectors[..., a], vectors[..., b]) * torch.exp(1j * positions[:, None] * frequency)
            turned[..., a], turned[..., b] = number.real * self.magnitude, number.imag * self.magnitude
        return turned


class Attention(nn.Module):
    def __init__(self, rotary, applied=True, layout="plain", dtype=torch.float32, after=lambda at, q, k: (q, k)):
        super().__init__()
        self.rotary, self.attn, self.applied, self.after = rotary, Kernel(layout, dtype), applied, after
        self.weight = torch.randn(HIDDEN, 3 * HEADS * DIM, generator=torch.Generator().manual_seed(1))

    def project(self, positions, hidden_states):
        q, k, v = (hidden_states.float() @ self.weight).view(-1, 3, HEADS, DIM).unbind(1)
        if self.applied:
            q, k = self.after(positions, self.rotary(positions, q), self.rotary(positions, k))
        return [vectors.flatten(1).to(self.attn.kv_cache.dtype) for vectors in (q, k, v)]

    def forward(self, positions, hidden_states):
        return self.attn(*self.project(positions, hidden_states))


class LatentKernel(nn.Module):
    num_heads, num_kv_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim = HEADS, 1, 10, 6, DIM
    kv_cache_dtype, _k_scale = "auto", None

    def __init__(self):
        super().__init__()
        self.kv_cache = torch.zeros(BLOCKS, BLOCK_TOKENS, self.kv_lora_rank + DIM)
        self.impl = SimpleNamespace(do_kv_cache_update=self.write)

    def write(self, kv_c_normed, k_pe, cache, slots, dtype, scale):
        cache.flatten(0, 1)[slots] = torch.cat([kv_c_normed, k_pe.squeeze(1)], dim=1)

    def forward(self, q, kv_c_normed, k_pe):
        raise AssertionError("attention must not run")


class LatentAttention(nn.Module):
    def __init__(self, after=lambda at, still, latent: (still, latent)):
        super().__init__()
        self.rotary, self.attn, self.after = Rotary(interleaved=True), LatentKernel(), after
        self.weight = torch.randn(HIDDEN, HEADS * (6 + DIM) + 10 + DIM, generator=torch.Generator().manual_seed(1))

    def project(self, positions, hidden_states):
        still, q, latent, k = (hidden_states @ self.weight).split([HEADS * 6, HEADS * DIM, 10, DIM], dim=1)
        still, latent = self.after(positions[:, None], still, latent)
        q = torch.cat([still.view(-1, HEADS, 6), self.rotary(positions, q.view(-1, HEADS, DIM))], dim=-1)
        return q, latent, self.rotary(positions, k[:, None])

    def forward(self, positions, hidden_states):
        return self.attn(*self.project(positions, hidden_states))


def rotations_of(*modules):
    layers = {f"layer {number}": module.attn for number, module in enumerate(modules)}
    return survey.rotations_of(layers, {module.attn: module for module in modules}, HIDDEN, WINDOW)


def copier_of(*modules, kind=Pages, states=()):
    pages = [kind(module.attn, BLOCK_TOKENS) for module in modules]
    return Copier(list(zip(pages, rotations_of(*modules), strict=True)), 40, 0, States(states))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["plain", "transposed keys", "strided", "small blocks"])
def test_a_loaded_entry_is_what_each_layer_would_compute_at_the_new_position(layout, dtype):
    schemes = [Rotary(), Rotary(interleaved=True), Rotary(2), Rotary(3, True), Rotary(slowed=4, magnitude=1.3)]
    modules = [Attention(rotary, True, layout, dtype) for rotary in schemes] + [
        Attention(Rotary(), False, layout, dtype)
    ]
    copier = copier_of(*modules)
    hidden = torch.randn(20, HIDDEN, generator=torch.Generator().manual_seed(2))
    slots, turns = np.arange(20)[::-1] * 2, np.repeat([-900, 0, -3, 40], 5)

    def compute(module, positions, blocks, places):
        _, keys, values = module.project(torch.tensor(positions), hidden)
        paged = torch.tensor([blocks[place // BLOCK_TOKENS] * BLOCK_TOKENS + place % BLOCK_TOKENS for place in places])
        module.attn.write(None, keys.view(-1, HEADS, DIM), values.view(-1, HEADS, DIM), module.attn.kv_cache, paged)

    for module in modules:
        compute(module, np.arange(700, 720), [4, 1], range(5, 25))
    copier.save([[4, 1]], Copy(np.arange(5, 25), slots))
    expected = []
    for module in modules:
        compute(module, np.arange(700, 720) + turns, [5, 2], range(9, 29))
        expected.append(module.attn.kv_cache.clone())
        module.attn.kv_cache.unflatten(0, (BLOCKS, -1))[[5, 2]] = 0
    copier.load([[5, 2]], Copy(np.arange(9, 29), slots, turns))
    for module, cache in zip(modules, expected, strict=True):
        torch.testing.assert_close(module.attn.kv_cache, cache, rtol=0, atol=2e-3 if dtype == torch.float32 else 0.13)


def test_only_the_rotary_part_of_a_latent_entry_is_turned():
    module, places = LatentAttention(), np.arange(BLOCK_TOKENS)
    copier, cache = copier_of(module, kind=LatentPages), module.attn.kv_cache
    hidden = torch.randn(BLOCK_TOKENS, HIDDEN, generator=torch.Generator().manual_seed(2))
    for block, first in (1, 700), (2, 40):
        cache[block] = torch.cat(
            [part.flatten(1) for part in module.project(first + torch.tensor(places), hidden)[1:]], 1
        )
    copier.save([[1]], Copy(places, places))
    copier.load([[3]], Copy(places, places, np.full(BLOCK_TOKENS, -660)))
    torch.testing.assert_close(cache[3], cache[2], rtol=0, atol=2e-3)


@pytest.mark.parametrize("part", [0, 1], ids=["query", "latent"])
def test_latent_attention_whose_other_parts_change_with_position_is_refused(part):
    def after(at, *parts):
        return [each * (1 + 0.07 * (at >= 4096) * (number == part)) for number, each in enumerate(parts)]

    with pytest.raises(ModelError, match="does more than turn"):
        rotations_of(LatentAttention(after))


def test_a_recurrent_state_comes_back_bit_for_bit_in_the_block_of_its_last_token():
    def layer():
        return SimpleNamespace(kv_cache=(torch.randn(BLOCKS, 3, 5).bfloat16(), torch.randn(BLOCKS, 2, 7, 7)))

    layers = [StateLayer(layer(), 1, 8), StateLayer(layer(), 2, 8)]
    copier = copier_of(Attention(Rotary()), module := Attention(Rotary()), states=layers)
    module.attn.kv_cache[2] = torch.nan  # as a block that held a state may look
    before = [[part.clone() for part in each.layer.kv_cache] for each in layers]
    places, slots = np.array([8]), np.array([9, 3, 30, 4])
    copier.save([[1], [0, 2], [0, 3]], Copy(places, np.array([5]), state=StateCopy(9, slots)))
    copier.load([[2], [4], [5]], Copy(places - 1, np.array([5]), np.array([-1]), StateCopy(8, slots)))
    assert not module.attn.kv_cache.isnan().any()
    for each, parts, source, target in zip(layers, before, (2, 3), (4, 5), strict=True):
        for part, expected in zip(each.layer.kv_cache, parts, strict=True):
            expected[target] = expected[source]
            assert torch.equal(part, expected)
    with pytest.raises(LookupError, match="freed"):
        copier.save([[1], [0, 2], [0, 3]], Copy(places, np.array([5]), state=StateCopy(8, slots)))


def test_a_step_waits_for_no_copy_and_a_load_follows_the_save_that_it_reads(monkeypatch):
    module, gate = Attention(Rotary()), threading.Event()
    copier, cache = copier_of(module), module.attn.kv_cache
    courier, save = Courier(copier), copier.save
    cache[1].normal_()
    first, second = (Copy(np.arange(16), np.arange(16) + start, np.zeros(16)) for start in (0, 16))
    copier.save([[1]], first)
    monkeypatch.setattr(copier, "save", lambda *arguments: gate.wait(60) and save(*arguments))
    courier.save(Order("saver", [[1]], second))
    courier.load(Order("reader", [[2]], second))
    courier.save(Order("suspect", [[1]], first), is_suspect=True)
    courier.load(Order("its reader", [[4]], first))
    assert courier.load_now(Order("tail", [[3]], first))
    assert (courier.collect(), torch.equal(cache[3], cache[1]), bool(cache[2].any())) == ([], True, False)
    gate.set()
    courier.close()
    outcomes = [(order.request, has_failed) for order, _, has_failed in courier.collect()]
    assert outcomes == [("saver", False), ("reader", False), ("suspect", True), ("its reader", True)]
    assert torch.equal(cache[2], cache[1])


def test_a_slot_whose_save_did_not_finish_is_not_loaded():
    module = Attention(Rotary())
    copier = copier_of(module)
    copy = Copy(np.array([0]), np.array([3]), np.array([0]))
    copier.save([[1]], copy)
    copier.load([[2]], copy)
    copier.spoil(copy)
    with pytest.raises(LookupError, match="never saved"):
        copier.load([[2]], copy)


def test_a_backend_that_changes_what_it_is_given_is_refused():
    with pytest.raises(ModelError, match="as they were written"):
        Pages(Kernel("scaling", torch.float32), BLOCK_TOKENS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "after",
    [
        lambda at, q, k: (q * (1 + 0.07 * (at >= 4096))[:, None, None], k),
        lambda at, q, k: (q, k * torch.linspace(0.5, 1.5, DIM)),
    ],
    ids=["queries scaled at far positions", "a weighted norm after the turn"],
)
def test_a_layer_that_does_more_than_turn_is_refused_by_name(after, dtype):
    with pytest.raises(ModelError, match="in layer 1, a position does more than turn"):
        rotations_of(Attention(Rotary(), dtype=dtype), Attention(Rotary(), dtype=dtype, after=after))


def test_alibi_and_a_model_without_rotary_positions_are_refused():
    module = Attention(Rotary(), applied=False)
    with pytest.raises(ModelError, match="no rotary positions"):
        rotations_of(module)
    module.attn.impl.alibi_slopes = torch.ones(HEADS)
    with pytest.raises(ModelError, match="ALiBi"):
        rotations_of(module)


@pytest.mark.parametrize("blocks", [[0, 3], [3, 0]])
def test_the_null_block_which_stands_for_freed_ones_is_neither_saved_nor_loaded_into(blocks):
    module = Attention(Rotary())
    copier = copier_of(module)
    copy = Copy(np.array([BLOCK_TOKENS - 1, BLOCK_TOKENS]), np.array([1, 2]), np.array([0, 0]))
    with pytest.raises(LookupError, match="freed"):
        copier.save([blocks], copy)
    with pytest.raises(LookupError, match="never saved"):
        copier.load([[4, 5]], copy)
    copier.save([[4, 5]], copy)
    with pytest.raises(LookupError, match="freed"):
        copier.load([blocks], copy)
