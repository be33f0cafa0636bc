"""The proof at load that we compute a model as Transformers does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from akv.system.engine.blocks import Blocks, row_errors
from akv.system.engine.runner import Forward
from akv.system.kernels import Layout
from akv.system.request import ModelError

PROBE_TOKENS = 16

_LOGITS = "its logits"


class Probe:
    """Transformers' own run of a few tokens, taken before we replace any part of the model."""

    @torch.inference_mode()
    def __init__(self, model: Any, *, quantized: bool = False) -> None:
        if getattr(model.config, "attn_logit_softcapping", None):  # Transformers' default attention leaves the cap out
            model.set_attn_implementation("eager")
        self.is_precise = model.dtype == torch.float32 and not quantized
        self._tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=PROBE_TOKENS)
        self._blocks = Blocks(model, PROBE_TOKENS)
        with self._blocks.recording():
            output = model(torch.as_tensor(self._tokens, device=model.device)[None], use_cache=False)
        self._logits = _centred(output.logits[0].float().cpu())

    @torch.inference_mode()
    def check(self, forward: Forward, steps: Iterable[Layout] = ()) -> None:
        """In `steps`, a token's slot is its index, and its position too."""
        found: dict[tuple[str, int], list[float]] = defaultdict(list)
        for layout in steps or _steps():
            rows = layout.slots
            with self._blocks.following(rows) as errors:
                logits = torch.from_numpy(forward(self._tokens[rows], rows, layout, np.arange(len(rows))))
            errors[_LOGITS] = row_errors(_centred(logits), self._logits[rows])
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


def _steps() -> Iterator[Layout]:
    """A prefill, and then the last three tokens one by one and as a batch."""
    stops = range(PROBE_TOKENS - 3, PROBE_TOKENS + 1)
    for start, stop in pairwise([0, *stops]):
        indices = np.arange(start, stop)
        yield Layout(indices, np.array([(len(indices), 1)]), np.array([(0, stop, 0)]), indices)
    last = np.arange(stops[0], PROBE_TOKENS)
    yield Layout(last, np.array([(1, 1)] * len(last)), np.array([(0, index + 1, 0) for index in last]), last)
