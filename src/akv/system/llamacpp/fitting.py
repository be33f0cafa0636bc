"""From the same keys at several positions to the rotation that explains them. No formula of any model's is assumed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from akv.system.llamacpp.keys import Floats, KeyRotation, Pairing

_RUNG = 8  # an angle that is known to a sixteenth of a turn can be followed this many times further
# Relative errors of a key. The first layer's inputs are the same at any position, so only its rounding differs, and
# that of the server's angles. Deeper, quantised weights magnify the rounding: 0.1 is common. A wrong scheme gives 1.
_FIRST_LAYER_ERROR, _ERROR_A_POSITION, _DEEP_ERROR = 0.03, 2e-7, 0.3


class UnexplainedError(Exception):
    """The message is a clause about the model."""


@dataclass(frozen=True, slots=True)
class KeySamples:
    """One layer's keys of a few tokens, at each of the distances that `ladder` gives."""

    values: Floats  # [distances, tokens, elements]
    is_quantised: bool
    cache: int = 0


def ladder(farthest: int) -> list[int]:
    """The last is held out of the fit."""
    rungs = [_RUNG**power for power in range(12) if _RUNG**power < farthest]
    return [0, *rungs, farthest, farthest * 5 // 8]


def fit_rotations(
    layers: Sequence[KeySamples], distances: Sequence[int], settings: Mapping[str, Any]
) -> tuple[list[KeyRotation | None], float]:
    """None for a layer whose keys do not move; and the largest error. `settings` are the GGUF's for its architecture.

    Raises `UnexplainedError`.
    """
    chosen: list[KeyRotation | None] = []
    known: dict[tuple[int, int], list[KeyRotation]] = {}  # by a layer's cache and width
    for layer in layers:
        alike = known.setdefault((layer.cache, layer.values.shape[2]), [])
        pairings = {each.pairing for each in alike} or set(_pairings(layer, settings))
        own = [_fit(pairing, layer.values, distances) for pairing in pairings]
        errors = {each: _error(each, layer, distances, [-1]) for each in (None, *alike, *own)}
        # An earlier layer has less noise, so its rotation is preferred where it does about as well.
        good_enough = 1.5 * min(errors.values()) + 1e-3
        best = next(
            (each for each in (None, *alike) if errors[each] <= good_enough), min(errors, key=errors.__getitem__)
        )
        alike += [best] if best and best not in alike else []
        chosen.append(best)

    worst = [_error(each, layer, distances, range(len(distances))) for each, layer in zip(chosen, layers, strict=True)]
    if not (
        min(worst, default=1) <= _FIRST_LAYER_ERROR + _ERROR_A_POSITION * max(distances)
        and np.max(worst) <= _DEEP_ERROR
    ):
        raise UnexplainedError(
            f"no rotation explains how its keys depend on their position (error {max(worst, default=1):.2f})"
        )
    return chosen, max(worst)


def _pairings(layer: KeySamples, settings: Mapping[str, Any]) -> Iterator[Pairing]:
    def given(*names: str) -> set[int]:
        return {value for name in names if isinstance(value := settings.get(name), int) and value > 0}

    heads = given("attention.key_length", "attention.key_length_swa") or {
        settings.get("embedding_length", 0) // max(int(np.max(settings.get("attention.head_count", 1))), 1)
    }
    for head in (head for head in heads if head and layer.values.shape[2] % head == 0):
        sizes = {size for size in given("rope.dimension_count", "rope.dimension_count_swa") | {head} if size <= head}
        mixes = {0, 64, head & -head} if layer.is_quantised and head % 64 == 0 else {0}
        for size, is_last, is_interleaved, mix in product(sizes, (False, True), (False, True), mixes):
            if size % 2 == 0:
                yield Pairing(head, (head - size) * is_last, size, is_interleaved, mix)


def _fit(pairing: Pairing, values: Floats, distances: Sequence[int]) -> KeyRotation:
    pairs = [pairing.pairs(each) for each in values]
    frequencies = np.zeros(pairing.size // 2)
    for distance, moved in zip(distances[1:-1], pairs[1:-1], strict=True):
        turn = (moved * pairs[0].conj()).sum(axis=(0, 1))
        frequencies += np.angle(turn * np.exp(-1j * distance * frequencies)) / distance
    return KeyRotation(pairing, frequencies)


def _error(rotation: KeyRotation | None, layer: KeySamples, distances: Sequence[int], rungs: Sequence[int]) -> float:
    """Of the median token, since rounding may send one to another expert."""
    first, errors = layer.values[0], []
    for rung in rungs:
        expected = rotation.turned(first.copy(), distances[rung]) if rotation else first
        norms = np.maximum(np.linalg.norm(first, axis=1), 1e-30)
        errors.append(np.median(np.linalg.norm(expected - layer.values[rung], axis=1) / norms))
    return float(np.max(errors))
