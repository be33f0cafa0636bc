"""Turning keys from one position to another, and finding out how a layer does it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from akv.system.contract import ModelError


class Turns:
    """How far each of some tokens is to be turned. Layers that share their frequencies share the cosines and sines."""

    def __init__(self, distances: Tensor) -> None:
        self._distances = distances.double()
        self._known: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def at(self, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        """Each [tokens, 1, pairs]."""
        if frequencies not in self._known:
            angles = torch.outer(self._distances, frequencies)[:, None]
            self._known[frequencies] = angles.cos().float(), angles.sin().float()
        return self._known[frequencies]


@dataclass(frozen=True, slots=True, eq=False)
class Rotation:
    """Of a head's first dimensions, in pairs. It is pure: YaRN's magnitude factor is in the stored keys already."""

    frequencies: Tensor  # float64, one for each pair; empty on a layer without positions
    interleaved: bool = False  # pairs are neighbours, not half the turned dimensions apart

    def turn(self, vectors: Tensor, turns: Turns) -> Tensor:
        """[tokens, heads, dim] -> [tokens, heads, dim]"""
        pairs = len(self.frequencies)
        cos, sin = turns.at(self.frequencies)
        first = slice(0, 2 * pairs, 2) if self.interleaved else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.interleaved else slice(pairs, 2 * pairs)
        x, y = vectors[..., first].float(), vectors[..., second].float()
        turned = vectors.clone(memory_format=torch.contiguous_format)
        turned[..., first], turned[..., second] = x * cos - y * sin, y * cos + x * sin
        return turned


def frequencies_of(table: Tensor) -> Tensor:
    """From a float32 table of [positions, cosines and then sines], whatever scaling made it."""

    def angles(position: int) -> Tensor:
        cos, sin = table[position].double().chunk(2)
        return torch.atan2(sin, cos)

    # A far row spreads the table's rounding over many positions, and at a power of two its angles were exact.
    far = 2 ** int(math.log2(min(len(table) - 1, 4096)))
    whole_turns = ((angles(1) * far - angles(far)) / math.tau).round()
    frequencies: Tensor = (angles(far) + whole_turns * math.tau) / far
    return frequencies


def trial_positions(window_tokens: int) -> list[int]:
    return sorted({0, window_tokens - 1, *(3**power for power in range(20) if 3**power < window_tokens)})


def prove(tables: Iterable[Tensor], positions: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Rotation:
    """The rotation that explains what a layer made of one input at each of the positions, the first of which is 0.

    `tables` are the frequencies to try. Queries count too: their scale may not depend on the position.
    """
    # The model's own angles are rounded to float32, which shows at far positions.
    tolerance = max(3 * torch.finfo(keys.dtype).eps, 1e-5) + 2e-7 * positions

    def explains(rotation: Rotation, vectors: Tensor) -> bool:
        if 2 * len(rotation.frequencies) > vectors.shape[-1]:
            return False
        error = rotation.turn(vectors[:1].float().expand_as(vectors), Turns(positions)) - vectors.float()
        return bool((error.flatten(1).norm(dim=1) < tolerance * vectors[0].float().norm()).all())

    still = Rotation(torch.empty(0, dtype=torch.float64, device=keys.device))
    candidates = [Rotation(table, interleaved) for table in tables for interleaved in (False, True)]
    for rotation in [*candidates, still]:
        if explains(rotation, keys) and explains(rotation, queries) and explains(still, values):
            return rotation
    raise ModelError(
        f"a position does more than turn its queries and keys, somewhere in the first {int(positions[-1]) + 1}"
        " (a smaller --max-model-len may help)"
    )
