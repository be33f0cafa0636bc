"""The live task: an agent looks up people's locker codes, and is later asked for some of them.

The lookups are scripted, so every policy meets the same history. The answers are the model's, and it cannot look again.
"""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from akv.agent import GeneratedMessage, JsonDict, ToolCall

LOOKUPS = 8
AGES = (2, 4, 7)  # of the records that are asked for; the latest lookup has age 1
ANSWER_TOKENS = 16

_NAMES = "Alice Ben Carla David Emma Frank Grace Henry Irene Jack Karen Leo Maria Nick Olivia Paul Rosa Sam Tina Victor"
_SYSTEM = "You look up locker codes. Answer each question with the four digits of the code and nothing else."


@dataclass(frozen=True, slots=True)
class Answer:
    age: int
    code: str
    reply: str

    @property
    def passed(self) -> bool:
        """The reply may be a sentence, but one that lists several codes has not chosen."""
        return set(re.findall(r"\d{4,}", self.reply)) == {self.code}


def play(seed: int, ask: Callable[[Sequence[JsonDict]], str]) -> list[Answer]:
    """One episode. `ask` is given a growing history, and returns the model's reply."""
    draw = random.Random(seed)
    names = draw.sample(_NAMES.split(), LOOKUPS)
    codes = [str(code) for code in draw.sample(range(1000, 10000), LOOKUPS)]
    messages: list[JsonDict] = [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": "Look up everyone on the team."},
    ]
    for number, (name, code) in enumerate(zip(names, codes, strict=True)):
        call = ToolCall(f"call{number:05}", "find", json.dumps({"name": name}))
        messages.append(GeneratedMessage("", (call,)).as_openai())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{name}'s locker code is {code}."})
    # Without an answer to imitate, a small model goes on making calls.
    messages.append({"role": "assistant", "content": "I have all the codes."})
    messages += [_question(names[-1]), {"role": "assistant", "content": codes[-1]}]
    answers = []
    for age in draw.sample(AGES, len(AGES)):
        messages.append(_question(names[-age]))
        answers.append(Answer(age, codes[-age], ask(messages)))
        messages.append({"role": "assistant", "content": answers[-1].reply})
    return answers


def _question(name: str) -> JsonDict:
    return {"role": "user", "content": f"What was {name}'s locker code?"}
