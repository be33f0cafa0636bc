"""No server: the files are spelled out here, after `state_write` in llama.cpp."""

import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from akv.system.cache import History, Operation
from akv.system.llamacpp.editing import edit
from akv.system.llamacpp.keys import BF16, F16, F32, Q8_0, KeyRotation, Pairing, decode, encode
from akv.system.llamacpp.slot_file import FileLayout, SlotFileError, find_layout, parse
from akv.system.llamacpp.survey import Abilities

FREQUENCIES = 100.0 ** -(np.arange(16) / 16)
ROTATION = KeyRotation(Pairing(32, 0, 32, False, 0), FREQUENCIES)
KINDS = list(product((2, 4), (False, True), (False, True)))


def spelled(tokens, keys, version=4, transposed=False, hybrid=False):
    """One layer, whose values are twice its keys, in the second of two streams. The cells are in reverse."""
    count, keys = len(tokens), keys[::-1].astype("<f2")
    listed = [-1, 1, count, *tokens, 0] if version == 4 else list(tokens)
    words = [0x67677371, version, len(listed), *listed, 2, 0, count]
    for position in reversed(range(count)):
        words += [position, 1, *[position, position, tokens[position]][: hybrid * (2 + (version == 4))], 0]
    words += [transposed, 1, *[0, 0] * (version == 4), F16, 64, 0]
    values = (
        struct.pack("<3i", F16, *((2, 32) if transposed else (64, 0)))
        + (2 * (keys.T if transposed else keys)).tobytes()
    )
    recurrent = struct.pack("<6iQ", 1, count - 1, 0, 0, 2, 0, 8) + b"a state." if hybrid else b""
    content = np.array(words, "<i4").tobytes() + keys.tobytes() + values + recurrent + b"SCKP..." * (version == 4)
    return np.frombuffer(content, np.uint8)


def random_keys(count):
    return np.random.default_rng(0).normal(size=(count, 32)).astype(np.float16)


def edited(folder, content, layout, before, after, has_origins=False):
    content.tofile(folder / "before")
    if has_origins:
        (folder / "new").replace(folder / "old")
    abilities = Abilities(None, not layout.is_recurrent, layout=layout, rotations=[[ROTATION]])
    origins = (folder / "old" if has_origins else None, folder / "new")
    edit(abilities, (before, after), (folder / "before", folder / "after"), origins)
    return np.fromfile(folder / "after", np.uint8)


@pytest.mark.parametrize(("version", "transposed", "hybrid"), KINDS)
def test_an_edit_keeps_the_survivors_in_order_and_leaves_a_gap_in_their_keys(tmp_path, version, transposed, hybrid):
    tokens, keys, kept = list(range(10, 20)), random_keys(10), [0, 1, 5, 6, 7, 8, 9]
    content = spelled(tokens, keys, version, transposed, hybrid)
    layout = find_layout(content)
    assert layout == FileLayout(3 + hybrid * (2 + (version == 4)), 1, True, hybrid)
    file = parse(
        edited(tmp_path, content, layout, History(tokens), History(tokens, [Operation(10, ((2, 5),))])), layout
    )
    (cells,) = file.caches
    assert (file.tokens.tolist(), cells.positions.tolist()) == ([tokens[n] for n in kept], list(range(7)))
    values = np.ascontiguousarray(cells.values[0].content.swapaxes(0, 1)).view(np.float16).reshape(7, 32)
    np.testing.assert_array_equal(values, 2 * keys[kept])
    turned = (keys[kept, :16] + 1j * keys[kept, 16:]) * np.exp(-3j * FREQUENCIES)
    np.testing.assert_allclose(
        cells.keys[0].content[0].view(np.float16), np.hstack([turned.real, turned.imag]), atol=2e-3
    )
    assert not hybrid or file.recurrent.tobytes().endswith(b"a state.")


def test_a_key_that_has_moved_two_hundred_times_has_the_bits_of_one_that_moved_once(tmp_path):
    tokens, layout = list(range(210)), FileLayout(3, 1, True, False)
    first = content = spelled(tokens, random_keys(210))
    history = History(tokens)
    for count in range(1, 201):
        before, history = history, History(tokens, [Operation(210, ((0, count),), True)])
        content = edited(tmp_path, content, layout, before, history, has_origins=count > 1)
    assert content.tobytes() == edited(tmp_path, first, layout, History(tokens), history).tobytes()


def test_a_file_of_other_tokens_or_of_an_unknown_version_is_refused(tmp_path):
    content, after = spelled([1, 2, 3], random_keys(3)), History([1, 9, 3], [Operation(3, ((0, 1),))])
    with pytest.raises(SlotFileError, match="other tokens"):
        edited(tmp_path, content, find_layout(content), History([1, 9, 3]), after)
    with pytest.raises(SlotFileError, match="version 5"):
        find_layout(spelled([1, 2, 3], random_keys(3), version=5))
    with pytest.raises(SlotFileError, match="keys, values and recurrent layers alone"):
        find_layout(np.append(spelled([1, 2, 3], random_keys(3), version=2), np.ones(40, np.uint8)))


@pytest.mark.parametrize(("version", "transposed", "hybrid"), KINDS)
def test_a_file_that_is_cut_short_anywhere_is_refused(version, transposed, hybrid):
    content = spelled([1, 2], random_keys(2), version, transposed, hybrid)
    layout = find_layout(content)
    for stop in range(len(content) - 7 * (version == 4)):
        with pytest.raises(SlotFileError):
            parse(content[:stop], layout)


WORDS = st.sampled_from([-1, 0, 1, 2, 3, 4, 64, 2**31 - 1, -(2**31)]) | st.integers(-(2**31), 2**31 - 1)


@settings(max_examples=300)
@given(st.sampled_from(KINDS), st.dictionaries(st.integers(0, 140), WORDS, min_size=1, max_size=3))
def test_any_damage_to_a_file_is_refused_or_harmless_to_the_parser_and_the_editor(tmp_path_factory, kind, damage):
    content = spelled([1, 2, 3], random_keys(3), *kind).copy()
    layout = find_layout(content)
    for place, word in damage.items():
        content[: len(content) // 4 * 4].view("<i4")[place % (len(content) // 4)] = word
    with suppress(SlotFileError):
        find_layout(content)
    with suppress(SlotFileError), np.errstate(all="ignore"):
        after = History([1, 2, 3], [Operation(3, ((0, 1),), True)])
        result = edited(tmp_path_factory.getbasetemp(), content, layout, History([1, 2, 3]), after)
        assert parse(result, layout).tokens.tolist() == [2, 3]


@pytest.mark.parametrize("kind", [F16, BF16, Q8_0])
def test_keys_are_read_and_rounded_as_ggml_does(kind):
    values = (np.random.default_rng(0).normal(size=(64, 64)) * np.logspace(-7, 3, 64)[:, None]).astype(np.float32)
    ggml_type = gguf.GGMLQuantizationType(kind)
    theirs = gguf.quantize(values, ggml_type).view(np.uint8)
    np.testing.assert_array_equal(decode(theirs, kind), gguf.dequantize(theirs, ggml_type))
    assert (encode(values, kind) != theirs).mean() < 1e-3  # ties may go the other way


@pytest.mark.parametrize(("kind", "mix"), [(F32, 0), (F16, 0), (BF16, 0), (Q8_0, 0), (Q8_0, 64), (Q8_0, 128)])
@pytest.mark.parametrize(("start", "size"), [(0, 128), (0, 32), (96, 32)])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_each_key_is_moved_as_by_its_own_matrix(monkeypatch, kind, mix, start, size, is_interleaved):
    monkeypatch.setattr("akv.system.llamacpp.keys._CHUNK_BYTES", 3000)
    draw, ggml_type = np.random.default_rng(0), gguf.GGMLQuantizationType(kind)
    before = gguf.quantize(draw.normal(size=(60, 256)).astype(np.float32), ggml_type).view(np.uint8)
    shifts, frequencies, after = draw.choice([0, 1, -3, -900], 60), draw.random(size // 2), before.copy()
    with ThreadPoolExecutor(2) as pool:
        KeyRotation(Pairing(128, start, size, is_interleaved, mix), frequencies).move(after, kind, shifts, pool.map)

    block = mix or 1
    signs = [[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    mixing = np.kron(np.eye(128 // block), signs) / block**0.5
    for shift, old, new in zip(shifts, *(gguf.dequantize(each, ggml_type) for each in (before, after)), strict=True):
        turn = np.eye(128)
        for pair, angle in enumerate(shift * frequencies):
            both = start + np.array([2 * pair, 2 * pair + 1] if is_interleaved else [pair, pair + size // 2])
            turn[np.ix_(both, both)] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        wanted = old.reshape(2, 128) @ mixing @ turn @ mixing
        np.testing.assert_allclose(new, wanted.ravel(), atol={F32: 1e-5, F16: 2e-3}.get(kind, 0.02))
    np.testing.assert_array_equal(after[shifts == 0], before[shifts == 0])
