"""A kernel's entries as plain bytes, to be taken out of their slots and put back in others."""

import numpy as np
import torch
from numpy.typing import NDArray

from akv.system.kernels.layout import Ints
from akv.system.kernels.window import Window


class Storage:
    def __init__(self, entries: torch.Tensor, order: str, window: Window | None = None) -> None:
        """`entries` is [..., slots, numbers]. Bytes mean the same only to storage with the same `order`."""
        self.order = f"{order}, with positions" if window else order
        self._window = window
        self._words = entries.flatten(0, -3).view(torch.int32)  # [parts of an entry, slots, words]
        self.entry_bytes = 4 * self._words.shape[0] * self._words.shape[2] + (4 if window else 0)

    @torch.inference_mode()
    def read(self, slots: Ints) -> NDArray[np.uint8]:
        """[slots, entry_bytes]"""
        words = self._words.transpose(0, 1)
        taken = words.numpy()[slots] if words.is_cpu else words[self._tensor(slots)].contiguous().cpu().numpy()
        taken = np.ascontiguousarray(taken).reshape(len(slots), -1)
        if self._window:
            taken = np.column_stack([taken, self._window.computed_at[slots]])
        return taken.view(np.uint8)

    @torch.inference_mode()
    def write(self, slots: Ints, entries: NDArray[np.uint8]) -> None:
        words, given = self._words.transpose(0, 1), entries.view(np.int32)
        if self._window:
            given, self._window.computed_at[slots] = given[:, :-1], given[:, -1]
        given = given.reshape(len(slots), *words.shape[1:])
        if words.is_cpu:  # NumPy copies whole runs, and wakes no threads
            words.numpy()[slots] = given
        else:
            words[self._tensor(slots)] = self._tensor(given)

    @torch.inference_mode()
    def take(self, slots: Ints) -> torch.Tensor:
        """As `read`, but the bytes stay on the device."""
        if self._words.is_cpu:
            return torch.from_numpy(self.read(slots))
        taken = self._words.transpose(0, 1)[self._tensor(slots)].flatten(1)
        if self._window:
            taken = torch.column_stack([taken, self._tensor(self._window.computed_at[slots])])
        return taken.contiguous().view(torch.uint8)

    @torch.inference_mode()
    def put(self, slots: Ints, entries: torch.Tensor) -> None:
        """As `write`, from the device."""
        if self._words.is_cpu:
            return self.write(slots, entries.contiguous().numpy())
        words, given = self._words.transpose(0, 1), entries.contiguous().view(torch.int32)
        if self._window:
            given, self._window.computed_at[slots] = given[:, :-1], given[:, -1].cpu().numpy()
        words[self._tensor(slots)] = given.unflatten(1, words.shape[1:])

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self._words.device)
