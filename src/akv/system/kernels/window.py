"""Narrows a layout to what a sliding window leaves of it, for every kernel. Integers only."""

from dataclasses import replace

import numpy as np

from akv.system.kernels.layout import Ints, Layout

_APART = 2**34  # more than the difference of any two positions


class Window:
    """Neighbouring slots need not hold neighbouring positions, so an entry's position is kept with it."""

    def __init__(self, size: int, capacity: int) -> None:
        self._size = min(size, 2**31)
        self.computed_at = np.zeros(capacity, dtype=np.int32)

    def narrow(self, layout: Layout) -> tuple[Layout, Ints]:
        """The layout without the keys that no row sees, and how many of its segment's keys each row passes over.

        It records the rows' positions. Its cost grows with the window and the extents, and not with the keys.
        """
        assert layout.positions is not None
        self.computed_at[layout.slots] = layout.positions
        rows = layout.segments[:, 0]
        near, keys = _last_keys(layout, rows + self._size - 1)  # since no two keys have one position

        first_slots, lengths, shifts = near.extents.T
        slots = (first_slots - lengths.cumsum() + lengths).repeat(lengths) + np.arange(keys.sum())
        offsets = np.arange(len(rows)) * _APART  # so that one search serves all the segments
        positions = self.computed_at[slots] + (shifts + offsets.repeat(near.segments[:, 1])).repeat(lengths)
        firsts = positions.searchsorted(layout.positions + offsets.repeat(rows) - self._size, side="right")
        earliest = firsts[rows.cumsum() - rows]
        return _last_keys(near, keys.cumsum() - earliest)[0], firsts - earliest.repeat(rows)


def _last_keys(layout: Layout, most_keys: Ints) -> tuple[Layout, Ints]:
    """The layout with at most so many keys at the end of each segment, and how many each then has."""
    rows, counts = layout.segments.T
    first_slots, lengths, shifts = layout.extents.T
    stops, first_extents = lengths.cumsum(), counts.cumsum() - counts
    starts = stops[first_extents + counts - 1] - most_keys
    kept = np.minimum(lengths, stops - starts.repeat(counts)).clip(0)
    segments = np.column_stack([rows, np.add.reduceat(kept > 0, first_extents)])
    extents = np.column_stack([first_slots + lengths - kept, kept, shifts])[kept > 0]
    return replace(layout, segments=segments, extents=extents), np.add.reduceat(kept, first_extents)
