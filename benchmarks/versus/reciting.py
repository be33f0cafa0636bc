"""`python reciting.py REPLIES.json serve ...` is `akv serve`, but the seed of a request picks what it must say."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from akv.prompt import Renderer
from akv.system.contract import Deliver, Request


class Recording:
    """A guide that makes the model say these tokens, whatever its logits. The drafter does not see it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._left = list(reversed(tokens))

    def allowed(self) -> np.ndarray:
        mask = np.zeros(self._left[-1] + 1, bool)
        mask[-1] = True
        return mask

    def advance(self, _: int) -> None:
        self._left.pop()


def reply_tokens(renderer: Renderer, message: dict[str, Any]) -> list[int]:
    """Without the end of its turn."""
    asked = [{"role": "user", "content": "Go on."}]
    answered = renderer.render([*asked, message], stable=True)
    tokens = answered.tokens[len(renderer.render(asked, stable=True).tokens) : answered.message_ends[-1]]
    return list(takewhile(lambda token: token not in renderer.stop_tokens, tokens))


def main() -> int:
    from akv.cli import main as akv
    from akv.system.embedded.engine import EmbeddedEngine

    replies, submit = json.loads(Path(sys.argv[1]).read_text()), EmbeddedEngine.submit

    def reciting(engine: EmbeddedEngine, request: Request, deliver: Deliver) -> Callable[[], None]:
        return submit(engine, replace(request, guide=Recording(replies[request.sampling.seed])), deliver)

    EmbeddedEngine.submit = reciting
    return akv(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
