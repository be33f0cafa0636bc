"""The proof at load that we compute a model as Transformers does."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from akv.system.engine.runner import Forward
from akv.system.kernels import Layout
from akv.system.request import ModelError

PROBE_TOKENS = 16


class Probe:
    """Transformers' own logits for a few tokens, taken before we replace any part of the model."""

    @torch.inference_mode()
    def __init__(self, model: Any, *, quantized: bool = False) -> None:
        if getattr(model.config, "attn_logit_softcapping", None):  # Transformers' default attention leaves the cap out
            model.set_attn_implementation("eager")
        self._tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=PROBE_TOKENS)
        ids = torch.as_tensor(self._tokens, device=model.device)
        self._logits = model(ids[None], use_cache=False).logits[0].float().cpu().numpy()
        self._tolerance = 1e-3 if model.dtype == torch.float32 and not quantized else 0.2

    def check(self, forward: Forward) -> None:
        """Runs a prefill, and then the last three tokens one by one and as a batch, so that every kernel runs."""
        stops = range(PROBE_TOKENS - 3, PROBE_TOKENS + 1)
        steps = []
        for start, stop in pairwise([0, *stops]):
            indices = np.arange(start, stop)
            layout = Layout(indices, np.array([(len(indices), 1)]), np.array([(0, stop, 0)]), indices)
            steps.append(forward(self._tokens[indices], indices, layout, indices - start))
        last = np.arange(stops[0], PROBE_TOKENS)
        batch = Layout(last, np.array([(1, 1)] * len(last)), np.array([(0, index + 1, 0) for index in last]), last)
        logits = np.concatenate([*steps, forward(self._tokens[last], last, batch, last - last[0])])
        expected = np.concatenate([self._logits, self._logits[last]])
        # Medians, since in bfloat16 Transformers' own logits can be far off at a position or two, the first above all.
        errors = (logits - expected).std(axis=1) / expected.std(axis=1)
        if not all(np.median(part) <= self._tolerance for part in np.split(errors, [stops[0], PROBE_TOKENS])):
            raise ModelError(f"AKV's logits differ from Transformers' own by up to {errors.max():.1%} of their spread")
