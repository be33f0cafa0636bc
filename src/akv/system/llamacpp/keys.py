"""Keys as llama.cpp stores them, and how to move them to other positions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.system.cache.runs import Ints
from akv.system.llamacpp.slot_file import Bytes

Floats = NDArray[np.float32]
Pairs = NDArray[np.complex64]

F32, F16, Q8_0, BF16 = EDITABLE_TYPES = 0, 1, 8, 30
_Q8_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
# NumPy converts halves one by one, five times more slowly than moving their bits and then mending the exponent.
_HALF_BIAS = np.float32(2.0**112)
_HALF_BITS = np.uint32(0x8FFFE000).view(np.int32)
_CHUNK_BYTES = 1 << 19  # of keys. With fewer, threads only wait for the GIL


def decode(rows: Bytes, ggml_type: int) -> Floats:
    """[cells, bytes] to [cells, elements]."""
    values: Floats
    if ggml_type == F32:
        values = rows.view(np.float32).copy()
    elif ggml_type == Q8_0:
        blocks = rows.view(_Q8_BLOCK)
        values = (blocks["values"] * blocks["scale"].astype(np.float32)[..., None]).reshape(len(rows), -1)
    else:
        bits = rows.view(np.int16).astype(np.int32)
        bits <<= 16 if ggml_type == BF16 else 13
        values = bits.view(np.float32)
        if ggml_type == F16:
            bits &= _HALF_BITS
            values *= _HALF_BIAS
    return values


def encode(values: Floats, ggml_type: int) -> Bytes:
    """Rounds to the nearest."""
    if ggml_type == F32:
        return values.view(np.uint8)
    if ggml_type == Q8_0:
        groups = values.reshape(len(values), -1, 32)
        blocks = np.empty(groups.shape[:2], _Q8_BLOCK)
        # Thrice as fast as `max`. Magnitudes are in the order of their bits.
        largest = np.maximum.reduceat(np.abs(values).view(np.int32), np.arange(0, values.shape[1], 32), axis=1)
        blocks["scale"] = scales = largest.view(np.float32) / 127
        blocks["values"] = np.rint(groups / np.maximum(scales, 1e-30)[..., None])
        return blocks.view(np.uint8)
    if ggml_type == BF16:
        return ((values.view(np.int32) + 0x8000) >> 16).astype(np.int16).view(np.uint8)
    bits = (values * (1 / _HALF_BIAS)).view(np.int32)
    bits += 0x1000
    signs = bits >> 16
    signs &= 0x8000
    bits >>= 13
    bits |= signs
    return bits.astype(np.int16).view(np.uint8)


@dataclass(frozen=True, slots=True)
class Pairing:
    """Which elements of a head turn together."""

    head_size: int
    start: int
    size: int
    is_interleaved: bool  # neighbours, and not the two halves
    hadamard_size: int  # a quantised key is mixed by this matrix after its rotation; 0 for none

    def pairs(self, values: Floats) -> Pairs:
        """A copy: [cells, heads, pairs]."""
        if self.hadamard_size:
            pairs: Pairs = (values.reshape(-1, self.head_size) @ _axes(self)).view(np.complex64)
            return pairs.reshape(len(values), -1, self.size // 2)
        first, second = self._parts(values)
        pairs = np.empty(first.shape, np.complex64)
        pairs.real, pairs.imag = first, second
        return pairs

    def turn(self, values: Floats, turns: Pairs) -> Floats:
        """In place."""
        if self.is_interleaved and not self.hadamard_size:
            self.turning(values).view(np.complex64)[:] *= turns
            return values
        pairs = self.pairs(values)
        if self.hadamard_size:
            pairs *= turns - 1
            values += (pairs.view(np.float32).reshape(-1, self.size) @ _axes(self).T).reshape(values.shape)
        else:
            pairs *= turns
            first, second = self._parts(values)
            first[:], second[:] = pairs.real, pairs.imag
        return values

    def turning(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of the elements that turn, if nothing mixes them: [cells, heads, elements]."""
        return values.reshape(len(values), -1, self.head_size)[..., self.start : self.start + self.size]

    def _parts(self, values: Floats) -> tuple[Floats, Floats]:
        """Views of each pair's first element and its second."""
        part, half = self.turning(values), self.size // 2
        return (part[..., 0::2], part[..., 1::2]) if self.is_interleaved else (part[..., :half], part[..., half:])


@dataclass(frozen=True, slots=True, eq=False)
class KeyRotation:
    pairing: Pairing
    frequencies: NDArray[np.float64]  # radians a position, for each pair

    def turned(self, values: Floats, shifts: Ints | int) -> Floats:
        """In place."""
        return self.pairing.turn(values, self._turns(np.atleast_1d(shifts)))

    def move(self, rows: Bytes, ggml_type: int, shifts: Ints, each: Callable[..., Iterable[Any]] = map) -> None:
        """In place. A key that does not move keeps its bits. `each` may be the `map` of a pool of threads."""
        pairing, moved = self.pairing, np.flatnonzero(shifts)
        distinct, which = np.unique(shifts[moved], return_inverse=True)
        if ggml_type != Q8_0:  # each element has its own bytes, so those that do not turn need no reading
            rows = pairing.turning(rows.view(np.uint32 if ggml_type == F32 else np.uint16)).view(np.uint8)
            pairing = replace(pairing, head_size=pairing.size, start=0)
        turns, step = self._turns(distinct), max(_CHUNK_BYTES // rows[0].size, 1)

        def move_chunk(start: int) -> None:
            cells = moved[start : start + step]
            values = decode(rows[cells].reshape(len(cells), -1), ggml_type)
            pairing.turn(values, turns[which[start : start + step]])
            rows[cells] = encode(values, ggml_type).reshape(-1, *rows.shape[1:])

        list(each(move_chunk, range(0, len(moved), step)))

    def _turns(self, shifts: Ints) -> Pairs:
        return np.exp(1j * shifts[:, None, None] * self.frequencies).astype(np.complex64)


@cache
def _axes(pairing: Pairing) -> Floats:
    """From a mixed head to the elements of its pairs, in order. The columns are orthonormal."""
    matrix: NDArray[Any] = np.ones((1, 1))
    while len(matrix) < pairing.hadamard_size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    unmixing = np.kron(np.eye(pairing.head_size // len(matrix)), matrix / len(matrix) ** 0.5)
    return replace(pairing, hadamard_size=0).pairs(unmixing.astype(np.float32))[:, 0].view(np.float32)
