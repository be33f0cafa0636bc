"""The proof at load that we compute a model as Transformers does."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from akv.system.cache.runs import to_extents
from akv.system.contract import ModelError
from akv.system.embedded.loop import Forward
from akv.system.kernels import Ints, Layout, NativeDecoder

PROBE_TOKENS = 16
_SLOTS = np.arange(PROBE_TOKENS) * 5 // 4  # of each token; every fifth is passed over, as a dropped entry is
PROBE_SLOTS = int(_SLOTS[-1]) + 1

_MOVE = 3  # positions, from each step to the next
_LOGITS = "its logits"


class ModelProbe:
    """Transformers' own run of a few tokens, taken before we replace any part of the model."""

    @torch.inference_mode()
    def __init__(self, model: Any, *, quantized: bool = False) -> None:
        if getattr(model.config, "attn_logit_softcapping", None):  # Transformers' default attention leaves the cap out
            model.set_attn_implementation("eager")
        self.is_precise = model.dtype == torch.float32 and not quantized
        self._tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=PROBE_TOKENS)
        self._blocks = _Blocks(model, PROBE_TOKENS)
        with self._blocks.recording():
            output = model(torch.as_tensor(self._tokens, device=model.device)[None], use_cache=False)
        self._logits = _centred(output.logits[0].float().cpu())

    @torch.inference_mode()
    def check(self, forward: Forward, steps: Sequence[Layout] = ()) -> None:
        """In `steps`, a token's slot is its index, and a segment has one extent. Uses `PROBE_SLOTS` slots."""
        found: dict[tuple[str, int], list[float]] = defaultdict(list)
        for rows, positions, layout in _with_operations(steps or list(_steps())):
            with self._blocks.following(rows, forward) as errors:
                logits = torch.from_numpy(forward(self._tokens[rows], positions, layout, np.arange(len(rows))))
            errors[_LOGITS] = _row_errors(_centred(logits), self._logits[rows])
            # Prefill, decoding and batched decoding take different kernels, so each is judged alone.
            sizes = layout.segments[:, 0]
            ways = np.where(sizes > 1, 0, min(len(sizes), 2)).repeat(sizes).tolist()
            for name, by_row in errors.items():
                for way, error in zip(ways, by_row.tolist(), strict=True):
                    found[name, way].append(error)
        for (name, _), each in found.items():
            # With fewer bits a row or two can be far off: the first above all, or one that goes to another expert.
            share = 0.9 if self.is_precise else 0.5 if name == _LOGITS else 0.25
            if not (error := np.quantile(each, share, method="lower")) <= (1e-3 if self.is_precise else 0.2):
                raise ModelError(f"AKV differs from Transformers by {error:.1%} in {name}")


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


def _with_operations(steps: Sequence[Layout]) -> Iterator[tuple[Ints, Ints, Layout]]:
    """Each step's indices, positions and layout, as if dropped entries lay about and a reposition came before it.

    No distance between two tokens changes, so only a kernel that carries out both gives Transformers' answer.
    """
    offsets = np.zeros(PROBE_TOKENS, dtype=np.int64)  # the position that each token was computed at, less its index
    for number, step in enumerate(steps):
        rows = step.slots
        offsets[rows] = offset = _MOVE * (len(steps) - 1 - number)
        extents = [to_extents(_SLOTS[:stop], offset - offsets[:stop]) for stop in step.extents[:, 1]]
        segments = np.column_stack([step.segments[:, 0], [len(each) for each in extents]])
        placed = replace(step, slots=_SLOTS[rows], segments=segments, extents=np.concatenate(extents))
        yield rows, rows + offset, replace(placed, positions=rows + offset)


def _steps() -> Iterator[Layout]:
    """A prefill, and then the last three tokens one by one and as a batch."""
    stops = range(PROBE_TOKENS - 3, PROBE_TOKENS + 1)
    for start, stop in pairwise([0, *stops]):
        indices = np.arange(start, stop)
        yield Layout(indices, np.array([(len(indices), 1)]), np.array([(0, stop, 0)]), indices)
    last = np.arange(stops[0], PROBE_TOKENS)
    yield Layout(last, np.array([(1, 1)] * len(last)), np.array([(0, index + 1, 0) for index in last]), last)


class _Blocks:
    """Compares two runs of a model block by block, where a *block* is a part of a layer: a norm, attention or experts.

    Sharp attention and the choice of experts can grow rounding, over the layers, into a wholly different answer. So
    each block of the second run is compared, and then made to give what it gave in the first.
    """

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._tokens = model, tokens
        self._outputs: dict[str, list[list[torch.Tensor | None]]] = defaultdict(list)  # of each call

    def recording(self) -> AbstractContextManager[None]:
        return self._watching(self._record)

    @contextmanager
    def following(self, rows: Ints, forward: Forward) -> Iterator[dict[str, torch.Tensor]]:
        """For a run of some of the recorded tokens. Gives the error in each row of each block that is called."""
        errors: dict[str, torch.Tensor] = {}
        see = partial(self._follow, rows.tolist(), errors)

        def see_native(name: str, output: torch.Tensor) -> Any:
            return see(name, (output[None],))[0][0]

        with forward.watching(see_native) if isinstance(forward, NativeDecoder) else self._watching(see):
            yield errors

    @contextmanager
    def _watching(self, see: Callable[[str, tuple[Any, ...]], tuple[Any, ...]]) -> Iterator[None]:
        def hook(name: str, _: object, __: object, output: Any) -> Any:
            return see(name, output) if type(output) is tuple else see(name, (output,))[0]

        with ExitStack() as hooks:
            for path, layer in self._model.named_modules():  # anew, since the kernels replace some
                for name, block in layer.named_children() if isinstance(layer, GradientCheckpointingLayer) else ():
                    hooks.enter_context(block.register_forward_hook(partial(hook, f"{path}.{name}")))
            yield

    def _record(self, name: str, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        has_rows = (isinstance(each, torch.Tensor) and each.shape[-2:-1] == (self._tokens,) for each in outputs)
        self._outputs[name].append([each.clone() if has else None for each, has in zip(outputs, has_rows, strict=True)])
        return outputs

    def _follow(
        self, rows: list[int], errors: dict[str, torch.Tensor], name: str, outputs: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        if len(calls := self._outputs[name]) != 1:
            return outputs
        followed = list(outputs)
        for number, (ours, whole) in enumerate(zip(outputs, calls[0], strict=False)):
            if whole is not None and ours is not None and ours.shape == (expected := whole[..., rows, :]).shape:
                followed[number] = expected.to(ours.dtype)
                if number == 0 and ours.is_floating_point():  # the others are such as a router's choices
                    errors[name] = _row_errors(ours, expected)
        return tuple(followed)


def _row_errors(ours: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """From [..., rows, width]: each row's error as a share of its length."""
    ours, expected = (each.float().cpu().movedim(-2, 0).flatten(1) for each in (ours, expected))
    errors: torch.Tensor = (ours - expected).norm(dim=1) / (expected.norm(dim=1) + 1e-30)
    return errors
