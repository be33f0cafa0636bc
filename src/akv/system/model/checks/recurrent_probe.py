"""The proof at load that a hybrid computed in pieces, from stored states, is Transformers' own in one piece."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from akv.system.contract import ModelError
from akv.system.embedded.loop import Forward
from akv.system.kernels.layout import Carry, Ints, Layout
from akv.system.model.checks.probe import PROBE_SLOTS, PROBE_TOKENS, ModelProbe
from akv.system.model.inspect.mixers import Mixer

Mix = Callable[[Mixer, torch.Tensor, Sequence[Carry]], torch.Tensor]

# Each step's pieces, as (start, stop, the state before, the state after): a start shorter than a convolution, a chunk
# that continues it, single tokens, a batch of those, and a return to the first state beside another sequence.
_STEPS = (
    [(0, 2, None, 0)],
    [(2, 10, 0, 1)],
    [(10, 11, 1, 2)],
    [(11, 12, 2, 1)],
    [(12, 13, 1, 3), (11, 12, 2, 2)],
    [(13, 14, 3, 1), (2, PROBE_TOKENS, 0, 2)],
)


class RecurrentProbe:
    """A `ModelProbe`, and what went into each mixer during it and came out."""

    def __init__(self, model: Any, mixers: list[Mixer], quantized: bool) -> None:
        self._seen: dict[Mixer, tuple[torch.Tensor, torch.Tensor]] = {}
        with ExitStack() as hooks:
            for mixer in mixers:
                hooks.enter_context(mixer.module.register_forward_hook(partial(self._see, mixer), with_kwargs=True))
            self._probe = ModelProbe(model, quantized=quantized)

    def _see(self, mixer: Mixer, _: object, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        if mixer in self._seen or not isinstance(output, torch.Tensor):
            raise ModelError(f"the recurrent module of layer {mixer.module.layer_idx} does more than AKV implements")
        self._seen[mixer] = (arguments[0] if arguments else named["hidden_states"])[0].clone(), output[0].clone()

    def check(self, forward: Forward, state_slots: int) -> None:
        """Uses the first `PROBE_SLOTS` slots, and four states after them."""
        self._probe.check(forward, list(_layouts(state_slots)))

    @torch.inference_mode()
    def check_mixers(self, mix: Mix, state_slots: int) -> None:
        """For a step that runs Transformers' own recurrent modules, each of which is tried alone."""
        steps = list(_layouts(state_slots))
        rows = np.concatenate([layout.slots for layout in steps])
        for mixer, (given, expected) in self._seen.items():
            outputs = torch.cat([mix(mixer, given[layout.slots], layout.carries) for layout in steps])
            self._compare(mixer, outputs, expected[rows])
            # What a few tokens leave in a state can be too faint to be missed, though what thousands leave is not.
            state, tokens = mixer.loud_state(given.device), given[None, :3]
            together = mixer(tokens, state.clone())
            self._compare(mixer, together, torch.cat([mixer(token, state) for token in tokens.split(1, dim=1)], dim=1))

    def _compare(self, mixer: Mixer, ours: torch.Tensor, expected: torch.Tensor) -> None:
        difference, size = float((ours.float() - expected).norm()), float(expected.float().norm())
        if not difference <= size * (1e-3 if self._probe.is_precise else 0.1):
            raise ModelError(
                f"its recurrent layer {mixer.module.layer_idx} does not resume exactly from a stored state"
            )


def _layouts(state_slots: int) -> Iterator[Layout]:
    """A token's slot is its index, and its position too."""

    def slots(state: int | None) -> Ints:
        return np.arange(0) if state is None else PROBE_SLOTS + state * state_slots + np.arange(state_slots)

    for pieces in _STEPS:
        indices = np.concatenate([np.arange(start, stop) for start, stop, _, _ in pieces])
        yield Layout(
            slots=indices,
            segments=np.array([(stop - start, 1) for start, stop, _, _ in pieces]),
            extents=np.array([(0, stop, 0) for _, stop, _, _ in pieces]),
            positions=indices,
            carries=[Carry(stop - start, slots(before), slots(after)) for start, stop, before, after in pieces],
        )
