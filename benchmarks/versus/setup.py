"""What every group of rows is given: the options, the two servers on demand, and prompts."""

import json
import random
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoConfig

from akv.prompt import Renderer
from versus.limits import Limits
from versus.servers import Akv, Peer, running

PROSE = "\n".join(topics.values())  # Python's own help pages: about 150,000 tokens that every machine has

# The peer's settings, by name: the type of its weights, and whether it uses flash attention.
SETTINGS = {f"{weights}, flash {flash}": (weights, flash) for weights in ("F16", "BF16") for flash in ("on", "off")}
Q8_SETTINGS = {f"Q8_0, flash {flash}": ("Q8_0", flash) for flash in ("on", "off")}


class Setup:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.model, self.threads, self.rounds = arguments.model, arguments.threads, arguments.rounds
        self.config = AutoConfig.from_pretrained(self.model)
        self.renderer = Renderer.load(self.model)
        self.limits = Limits.measure(self.threads)
        version = subprocess.check_output([arguments.llama_server, "--version"], stderr=subprocess.STDOUT, text=True)
        self.peer_version = "; ".join(version.strip().splitlines()[-2:])
        self.peer_speeds: dict[str, dict[str, float]] = {}  # by kind of work, and then by setting
        earlier = arguments.settings_from
        self.earlier_peer_speeds = json.loads(earlier.read_text())["peer_speeds"] if earlier else {}
        vocabulary = self.renderer.tokenizer.get_vocab()
        self._words = sorted(f" {piece[1:]}" for piece in vocabulary if re.fullmatch("[Ġ▁][a-z]{3,}", piece))
        self.random = random.Random(0)

    def scaled(self, size: int) -> int:
        return max(2, round(size * self.arguments.scale))

    def words(self, tokens: int) -> str:
        """Text that has not been sent before, of one token a word."""
        return "".join(self.random.choices(self._words, k=tokens))

    def settings_for(self, work: str, settings: dict[str, tuple[str, str]] = SETTINGS) -> list[str]:
        speeds = self.earlier_peer_speeds.get(work)
        return [max(speeds, key=speeds.get)] if speeds else list(settings)

    @contextmanager
    def akv(
        self,
        *flags: str,
        model: str | None = None,
        cache_tokens: int = 16384,
        drafts: bool = False,
        program: Sequence[str] = ("-m", "akv"),
    ) -> Iterator[Akv]:
        """With no drafts unless asked, since a small model that is made to run on repeats itself."""
        flags += () if drafts else ("--no-drafts",)
        command = [sys.executable, *program, "serve", model or self.model, "--device", "cpu", "--kernels", "native"]
        with running([*command, "--threads", str(self.threads), "--kv-cache-tokens", str(cache_tokens), *flags]) as url:
            yield Akv(url)

    @contextmanager
    def peer(self, setting: str, *flags: str, context_tokens: int, slots: int = 1) -> Iterator[Peer]:
        """`setting` is a name from above, and then any further flags, each after a plus sign."""
        name, *more = setting.split(" + ")
        weights, flash = (SETTINGS | Q8_SETTINGS)[name]
        flags += tuple(" ".join(more).split())
        options = {
            "--model": self.arguments.gguf / f"{Path(self.model).name}-{weights}.gguf",
            "--flash-attn": flash,
            "--threads": self.threads,
            "--ctx-size": context_tokens * slots,
            "--parallel": slots,
            "--cache-ram": 0,  # or it would spend time saving each prompt that it abandons
        }
        command = [str(part) for option in options.items() for part in option]
        with running([str(self.arguments.llama_server.resolve()), *command, *flags]) as url:
            yield Peer(url, self.renderer)
