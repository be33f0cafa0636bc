import json
import re
import runpy
from pathlib import Path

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


def test_the_benchmark_plays_on_a_server_and_goes_on_from_its_saved_answers(tiny_url, tmp_path, monkeypatch, capsys):
    saved = tmp_path / "answers.jsonl"

    def benchmark(episodes):
        flags = ["--url", tiny_url, "--policy", "rolling:keep=3", "--save", str(saved), "--episodes", episodes]
        monkeypatch.setattr("sys.argv", ["lockers.py", *flags])
        runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "lockers.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    assert benchmark("1")[-1] == "0.0"
    row = json.loads(saved.read_text())
    saved.write_text(json.dumps(row | {"answers": [a | {"reply": a["code"]} for a in row["answers"]]}) + "\n")
    *_, rates, score = benchmark("2")
    assert (rates.count("50% (9% to 91%)"), score) == (4, "0.5")
