"""The policies that a replay can compare: the same decisions, carried out in the cache or in the text."""

import difflib
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass

from akv.agent import CachePolicy, JsonDict
from akv.agent.policies import TurnReposition, TurnSelection, TurnTrigger
from akv.lab.errors import LabError

_FORMS = {"full": "full", "rolling": "rolling:keep=N", "trim": "trim:keep=N"}


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    decisions: CachePolicy
    edits_text: bool = False  # take the dropped messages out of the text, and send no operations


def parse_policy(text: str) -> Policy:
    kind, _, options = "".join(text.split()).partition(":")
    if kind not in _FORMS:
        nearest = difflib.get_close_matches(re.split(r"\W", kind.lower())[0], _FORMS, n=1)
        hint = f"did you mean {_FORMS[nearest[0]]}? " if nearest else ""
        raise LabError(f"unknown policy {text!r}: {hint}The policies are {', '.join(_FORMS.values())}")
    if kind == "full":
        if options:
            raise LabError(f"bad policy {text!r}: full takes no options")
        return Policy("full", CachePolicy())
    match = re.fullmatch(r"keep=([0-9]{1,9})", options)
    if not match or int(match[1]) == 0:
        raise LabError(
            f"bad policy {text!r}: write {_FORMS[kind]}, where N is the number of tool turns to keep, 1 or more"
        )
    keep = int(match[1])
    first_drop = keep + 1
    decisions = CachePolicy(trigger=TurnTrigger(), selector=TurnSelection(keep), reposition=TurnReposition(first_drop))
    return Policy(f"{kind}:keep={keep}", decisions, edits_text=kind == "trim")


def trim_text(messages: Sequence[JsonDict], dropped: Set[int]) -> list[JsonDict]:
    """The history without the dropped messages. A result whose call stays is blanked, since a call needs one."""
    kept = []
    call_stays = False
    for message_id, message in enumerate(messages):
        if message["role"] == "assistant":
            call_stays = message_id not in dropped
        if message_id not in dropped:
            kept.append(message)
        elif message["role"] == "tool" and call_stays:
            kept.append(message | {"content": ""})
    return kept
