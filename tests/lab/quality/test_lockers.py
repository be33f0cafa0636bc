import re

import pytest

from akv.lab.policies import trim_text
from akv.lab.quality.lockers import AGES, LOOKUPS, Answer, play


def reader(keep):
    """Answers from the text of the last `keep` results alone."""

    def ask(messages):
        results = [number for number, message in enumerate(messages) if message["role"] == "tool"]
        text = " ".join(message["content"] for message in trim_text(messages, set(results[:-keep])))
        name = re.search(r"(\w+)'s", messages[-1]["content"])[1]
        return " ".join(re.findall(rf"{name}'s locker code is (\d+)", text))

    return ask


@pytest.mark.parametrize("keep", [1, 3, 6, LOOKUPS])
def test_an_answer_can_be_read_exactly_while_its_result_is_kept(keep):
    for seed in range(10):
        answers = play(seed, reader(keep))
        assert {answer.age: answer.passed for answer in answers} == {age: age <= keep for age in AGES}


def test_no_message_but_its_result_gives_a_code_away():
    said = []
    answers = play(0, lambda messages: said.extend(m for m in messages if m["role"] != "tool") or "?")
    assert not any(answer.code in str(said) for answer in answers)


def test_a_seed_fixes_the_episode():
    assert play(1, reader(8)) == play(1, reader(8)) != play(2, reader(8))


@pytest.mark.parametrize(
    ("reply", "passed"), [("4821", True), ("It is 4821.", True), ("4821 or 1234", False), ("48210", False), ("", False)]
)
def test_a_reply_passes_with_the_code_and_no_other(reply, passed):
    assert Answer(2, "4821", reply).passed is passed
