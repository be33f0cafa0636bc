"""What making an engine from a Transformers model takes on any device."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from akv import __version__
from akv.system.cache import Cache, Spill, SpillFolder
from akv.system.embedded.drafting import Sources
from akv.system.embedded.loop import Forward, Loop, Step
from akv.system.embedded.scheduler import Scheduler
from akv.system.kernels import NativeDecoder, Storage
from akv.system.model.checks.probe import PROBE_SLOTS, ModelProbe
from akv.system.model.forward.recurrent import Recurrent
from akv.system.model.inspect.architecture import shape_of, window_of

_LEAST_SOURCE_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Options:
    cache_tokens: int | None = None
    stop_tokens: Iterable[int] = ()
    drop_aware: bool = True
    spill_folder: SpillFolder | None = None
    drafts: bool = True


class Assembly:
    """Takes all that it needs of a model at once, since the kernels then take the model apart."""

    def __init__(self, model: Any, options: Options, quantize: str | None = None) -> None:
        self.window = window_of(model.config)
        self.shape = shape_of(model, self.window)
        self._options, self._quantize = options, quantize
        self._vocabulary, self._entry_bytes = model.config.vocab_size, self.shape.entry_bytes(model.dtype)
        self._recurrent = Recurrent(model, self._entry_bytes, quantized=bool(quantize))
        self._probe = None if self.is_hybrid else ModelProbe(model, quantized=bool(quantize))
        self._weights = _weights_digest(model) if options.spill_folder else ""
        ends = model.generation_config.eos_token_id
        self._stop_tokens = frozenset([*options.stop_tokens, *([ends] if isinstance(ends, int) else ends or ())])
        self._number_format = str(model.dtype).removeprefix("torch.") + (f", {quantize} weights" if quantize else "")

    @property
    def is_hybrid(self) -> bool:
        return self._recurrent.state_slots > 0

    @property
    def ample_tokens(self) -> int:
        """The most that a cache holds by default."""
        return 16 * (self.window + self._recurrent.reserved_slots)

    def tokens_in(self, room_bytes: int) -> int:
        return max(0, room_bytes // self._entry_bytes - self._recurrent.reserved_slots)

    def slots_for(self, cache_tokens: int) -> int:
        return max(cache_tokens, PROBE_SLOTS) + self._recurrent.reserved_slots

    def engine(
        self,
        forward: Forward,
        storage: Storage,
        cache_tokens: int,
        chunk_tokens: int,
        running: str,
        step: Step | None = None,
    ) -> Loop:
        """Raises `ModelError` unless `forward` computes what Transformers did. The loop runs `step` if given."""
        (self._probe or self._recurrent).check(self._recurrent.wrap(forward, storage))
        step = self._recurrent.wrap(step or forward, storage)
        folder = self._options.spill_folder
        # A spilled file is of use only where the same tokens give the same bytes, which a release may change.
        order = storage.order + ", native states" * (self.is_hybrid and isinstance(forward, NativeDecoder))
        identity = hashlib.sha256(f"{__version__} {self._weights} {self._quantize} {order}".encode())
        cache = Cache(
            cache_tokens + self._recurrent.reserved_slots,
            state_slots=self._recurrent.state_slots,
            drop_aware=self._options.drop_aware,
            spill=Spill(folder, identity.hexdigest()[:32], storage) if folder else None,
        )
        description = f"{running}; {self._number_format}; window {self.window:,}; cache {cache_tokens:,} tokens"
        scheduler = Scheduler(cache, chunk_tokens=chunk_tokens)
        sources = Sources(max(_LEAST_SOURCE_BYTES, 64 * cache_tokens)) if self._options.drafts else None
        return Loop(step, scheduler, self.window, self._vocabulary, self._stop_tokens, description, sources)


def _weights_digest(model: Any) -> str:
    """Of a Transformers model: its configuration and every weight, wherever it was loaded from."""
    config = model.config.to_dict() | {"_name_or_path": None}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
