"""Compares the server with `akv.reference`, run here in float32."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from akv.agent import JsonDict
from akv.checks.server.endpoint import TOP_TOKENS, Endpoint, Logprobs, distance
from akv.checks.server.findings import MOST_ROUNDING, ROUNDING_MARGIN, Finding, FindingOutcome, without_logprobs
from akv.checks.server.histories import TEXTS, TRIMMED, VARIANTS, WHOLE, Dialogue, new_nonce
from akv.errors import UserError
from akv.prompt import PromptError, Renderer
from akv.reference import State

_NAME = "answers equal the reference"
_LEAST_TOLERANCE = 1e-3
_WITH_OPERATIONS = [history for history in VARIANTS if history.drops]
_IGNORING: dict[str, Callable[[Dialogue], Dialogue]] = {
    "drops": lambda history: replace(history, drops={}),
    "repositions": lambda history: replace(history, repositions=()),
}


class ReferenceCheck:
    def __init__(self, model: str) -> None:
        logging.disable_progress_bar()
        try:
            self._renderer = Renderer.load(model)
            self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, trust_remote_code=False)
        except PromptError as error:
            raise UserError(str(error)) from error
        except Exception as error:  # the hub, the file system and each parser raise their own kinds
            raise UserError(f"cannot load {model}: {error}") from error
        try:
            state = State(self._model)
            state.append([0])
            state.reposition()
        except NotImplementedError as error:
            raise UserError(f"{model}: {error}. Leave out --model") from error

    def check(self, endpoint: Endpoint) -> Iterator[Finding]:
        if not endpoint.has_logprobs:
            yield without_logprobs(_NAME)
            return
        nonce = new_nonce()

        def apart(history: Dialogue, **changes: object) -> float:
            fields = endpoint.fields(history, nonce) | changes
            return distance(endpoint.observe(fields).logprobs, self._logprobs(fields))

        # Not even the nonce is dropped here, or a fault in that operation would pass for the cost of a number format.
        # Its reposition, which then moves nothing, still asks for the stable rendering.
        plain = WHOLE, TRIMMED, Dialogue(TEXTS[:1]), Dialogue(TEXTS[:3]), Dialogue(TEXTS[2:])
        rounding = max(apart(history, drop_message={}) for history in plain)
        if rounding > MOST_ROUNDING:
            detail = f"{rounding:.4f} apart with nothing dropped. Is --model the server's model, with its template?"
            yield Finding(_NAME, "fail", detail, {"rounding": rounding})
            return
        furthest = max(map(apart, _WITH_OPERATIONS))
        tolerance = max(_LEAST_TOLERANCE, ROUNDING_MARGIN * rounding)
        outcome: FindingOutcome = "pass" if furthest <= tolerance else "fail"
        detail = f"{furthest:.4f} apart with operations and {rounding:.4f} without; {tolerance:.4f} is allowed"
        if outcome == "pass" and (unseen := self._unseen(partial(endpoint.fields, nonce=nonce), tolerance + furthest)):
            outcome, detail = "not shown", f"{detail}, but the reference is about as near if it ignores {unseen}"
        yield Finding(_NAME, outcome, detail, {"distance": furthest, "tolerance": tolerance, "rounding": rounding})

    def _unseen(self, fields_of: Callable[[Dialogue], JsonDict], least: float) -> str | None:
        """A kind of operation that moves no answer of the reference by more than `least`."""
        for kind, ignoring in _IGNORING.items():
            pairs = ((fields_of(history), fields_of(ignoring(history))) for history in _WITH_OPERATIONS)
            if all(one == other or distance(*map(self._logprobs, (one, other))) <= least for one, other in pairs):
                return kind
        return None

    def _logprobs(self, fields: JsonDict) -> Logprobs:
        prompt, state = self._renderer.render(fields["messages"], stable=True), State(self._model)
        edges = [0, *prompt.message_ends]
        done = 0
        for index in sorted({*map(int, fields["drop_message"]), *fields["reposition"]}):
            state.append(prompt.tokens[done : edges[index + 1]])
            done = edges[index + 1]
            for dropped in fields["drop_message"].get(str(index), ()):
                state.drop(range(edges[dropped], edges[dropped + 1]))
            if index in fields["reposition"]:
                state.reposition()
        top = state.append(prompt.tokens[done:]).topk(TOP_TOKENS)
        spellings = map(self._renderer.vocabulary.token_bytes, top.indices.tolist())
        return dict(reversed(list(zip(spellings, top.values.tolist(), strict=True))))
