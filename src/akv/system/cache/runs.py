"""Arrays of integers, and their shorter spelling as runs of consecutive values."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def to_extents(slots: Ints, shifts: Ints) -> Ints:
    """[extents, 3] of (first slot, length, shift): consecutive slots whose keys have all moved by one distance."""
    begins = np.ones(len(slots), dtype=bool)
    begins[1:] = (slots[1:] != slots[:-1] + 1) | (shifts[1:] != shifts[:-1])
    starts = np.flatnonzero(begins)
    return np.stack([slots[starts], np.diff(starts, append=len(slots)), shifts[starts]], axis=1)


def slots_of(extents: Ints) -> Ints:
    first_slots, lengths = extents[:, 0], extents[:, 1]
    slots: Ints = np.repeat(first_slots - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    return slots


def common_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
