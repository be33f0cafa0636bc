import pytest

from akv.lab.errors import LabError
from akv.lab.policies import parse_policy, trim_text
from tests.agent.histories import grow, history


def test_rolling_repositions_with_each_drop_and_not_before():
    sent, _ = grow(parse_policy("rolling: keep=2").decisions, "u1111")
    assert (sent["drop_message"], sent["reposition"]) == ({"6": [2], "8": [4]}, [6, 8])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("roling:keep=8", r"did you mean rolling:keep=N\?"),
        ("Trim=8", r"did you mean trim:keep=N\?"),
        ("", "The policies are full, rolling:keep=N, trim:keep=N"),
        ("full:keep=8", "no options"),
        *((f"rolling{options}", "write rolling:keep=N") for options in ("", ":8", ":kep=8", ":keep=0", ":keep=-1")),
    ],
)
def test_a_typo_says_what_to_write(text, words):
    with pytest.raises(LabError, match=words):
        parse_policy(text)


def test_trimming_blanks_a_result_whose_call_stays_and_deletes_the_rest():
    messages = history("su1u11")
    assert trim_text(messages, {1, 2, 3, 6}) == [
        *(messages[0], messages[4], messages[5], messages[6] | {"content": ""}, messages[7], messages[8])
    ]
    assert messages == history("su1u11")
