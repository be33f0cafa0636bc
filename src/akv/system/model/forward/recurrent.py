"""Runs a hybrid model's recurrent layers on a batch of many sequences, each with its own state.

A state lives in slots of the cache, as bytes: each mixer has a run of them, which is taken out, advanced, and put in
the slots of the next state. So only one layer's states are ever outside the cache's budget.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from akv.system.cache import STATES_OF_A_REQUEST
from akv.system.embedded.loop import Forward
from akv.system.kernels import NativeDecoder, Storage
from akv.system.kernels.layout import Carry, Ints, Layout
from akv.system.model.checks.recurrent_probe import RecurrentProbe
from akv.system.model.inspect.mixers import Mixer, find_mixers, has_mixers

_Output = TypeVar("_Output")
_Step = Callable[[Ints, Ints, Layout, Ints], _Output]


class Recurrent:
    """Does nothing for a model without recurrent layers. To be made before we replace any part of the model."""

    def __init__(self, model: Any, entry_bytes: int, *, quantized: bool = False) -> None:
        self._spans: dict[Mixer, slice] = {}  # of a state's slots
        self.state_slots = 0
        for mixer in find_mixers(model) if has_mixers(model.config) else ():
            slots = -(-mixer.state_bytes // entry_bytes)
            self._spans[mixer] = slice(self.state_slots, self.state_slots + slots)
            self.state_slots += slots
        self.state_bytes = self.state_slots * entry_bytes
        self.reserved_slots = STATES_OF_A_REQUEST * self.state_slots
        self._probe = RecurrentProbe(model, list(self._spans), quantized) if self._spans else None

    def wrap(self, forward: _Step[_Output], storage: Storage) -> _Step[_Output]:
        """`forward` calls the model on a batch as one row of tokens, and keeps its entries in `storage`.

        The native step is left as it is, since it carries the states itself.
        """
        self._storage = storage
        return partial(self._forward, forward) if self._spans and not isinstance(forward, NativeDecoder) else forward

    def check(self, forward: Forward) -> None:
        """Raises `ModelError` unless the wrapped `forward` carries and resumes states as Transformers would."""
        assert self._probe
        if not isinstance(forward, NativeDecoder):
            self._probe.check_mixers(self._mix, self.state_slots)
        self._probe.check(forward, self.state_slots)
        self._probe = None  # or its tensors would live as long as the engine

    def _forward(
        self, forward: _Step[_Output], tokens: Ints, positions: Ints, layout: Layout, wanted_rows: Ints
    ) -> _Output:
        with self._carrying(layout.carries):
            return forward(tokens, positions, layout, wanted_rows)

    @contextmanager
    def _carrying(self, carries: Sequence[Carry]) -> Iterator[None]:
        def call(mixer: Mixer, hidden_states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return self._mix(mixer, hidden_states[0], carries)[None]

        try:
            for mixer in self._spans:
                mixer.module.forward = partial(call, mixer)
            yield
        finally:
            for mixer in self._spans:
                mixer.restore()

    def _mix(self, mixer: Mixer, hidden: torch.Tensor, carries: Sequence[Carry]) -> torch.Tensor:
        """[rows, width]. Replies go together, as do chunks with as many rows, to share the weights."""
        pieces, outputs = hidden.split([carry.rows for carry in carries]), [list[torch.Tensor]() for _ in carries]
        groups = defaultdict(list)
        for number, carry in sorted(enumerate(carries), key=lambda each: -each[1].rows):
            groups[1 if carry.is_reply else carry.rows, len(carry.before)].append(number)
        span = self._spans[mixer]
        for (at_once, has_state), numbers in groups.items():
            after = np.concatenate([carries[number].after[span] for number in numbers])
            if has_state:
                states = self._storage.take(np.concatenate([carries[number].before[span] for number in numbers]))
            else:
                states = hidden.new_zeros((len(after), self._storage.entry_bytes), dtype=torch.uint8)
            for start in range(0, carries[numbers[0]].rows, at_once):
                going = [number for number in numbers if carries[number].rows > start]  # the first few
                given = torch.stack([pieces[number][start : start + at_once] for number in going])
                for number, output in zip(
                    going, mixer(given, states.view(len(numbers), -1)[: len(going)]), strict=True
                ):
                    outputs[number].append(output)
            self._storage.put(after, states)
        return torch.cat([output for each in outputs for output in each])
