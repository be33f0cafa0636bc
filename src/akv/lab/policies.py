"""The policies that a replay can compare: the same decisions, carried out in the cache or in the text."""

import difflib
import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Self

from akv.agent import CachePolicy, JsonDict, PolicyError, language, load_policy
from akv.agent.policies.utils.tokenization import ModelTokenCounter
from akv.lab.errors import LabError


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    decisions: CachePolicy | language.Policy
    edits_text: bool = False  # take the dropped messages out of the text, and send no operations

    @property
    def drops_tool_results_only(self) -> bool:
        return self.name.startswith(("rolling", "trim")) and "results=user" not in self.name

    def for_model(self, tokenizer: str, window_tokens: int) -> Self:
        if isinstance(self.decisions, CachePolicy):
            return self
        try:
            decisions = language.completed(self.decisions, lambda: ModelTokenCounter(tokenizer), window_tokens)
        except PolicyError as error:
            raise LabError(str(error)) from error
        return replace(self, decisions=decisions)


def read_policy(spec: str) -> Policy:
    """The policy language, and `trim`: the decisions of `rolling`, carried out in the text."""
    word = re.split(r"\W", spec.strip())[0]
    trims = not spec.lower().endswith(".toml") and not os.path.isfile(spec) and _is_near(word, "trim")
    if trims and word != "trim":
        raise LabError(f"unknown policy {word!r}: did you mean trim?")
    try:
        decisions = load_policy(spec.replace("trim", "rolling", 1) if trims else spec)
    except PolicyError as error:
        raise LabError(str(error).replace("rolling", "trim") if trims else str(error)) from error
    return Policy(str(decisions).replace("rolling", "trim", 1) if trims else str(decisions), decisions, trims)


def _is_near(word: str, name: str) -> bool:
    return bool(difflib.get_close_matches(word.lower(), [name]))


def trim_text(messages: Sequence[JsonDict], dropped: Set[int]) -> list[JsonDict]:
    """The history without the dropped messages. A result whose call stays is blanked, since a call needs one."""
    kept = []
    call_stays = False
    for message_id, message in enumerate(messages):
        if message["role"] == "assistant":
            call_stays = message_id not in dropped
        if message_id not in dropped:
            kept.append(message)
        elif call_stays and (message["role"] == "tool" or messages[message_id - 1]["role"] == "assistant"):
            kept.append(message | {"content": ""})
    return kept
