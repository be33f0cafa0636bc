import pytest

from akv.lab.errors import LabError
from akv.lab.traces import read_run
from tests.agent.histories import call, history, result
from tests.lab.recordings import save, swe_agent, tau_bench, tau_bench_messages


def test_swe_agent_messages_become_plain_ones_and_the_last_call_needs_no_result(tmp_path):
    run = read_run(save(tmp_path, swe_agent()), 0)
    calls = [{"id": "c1", "type": "function", "function": {"name": "bash", "arguments": "{}"}}]
    assert run.format == "SWE-agent"
    assert run.messages == [
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "content": "Look.", "tool_calls": calls},
        {"role": "tool", "content": "OBSERVATION:\na.py", "tool_call_id": "c1"},
        {"role": "assistant", "content": "Submit.", "tool_calls": calls},
    ]


def test_a_tau_bench_run_is_picked_by_number_and_ends_at_its_last_reply(tmp_path):
    run = read_run(save(tmp_path, tau_bench(tau_bench_messages(1), tau_bench_messages(2))), 1)
    assert (run.format, run.number, run.runs_in_file) == ("tau-bench", 1, 2)
    assert [message["role"][0] for message in run.messages] == list("suatata")
    assert run.messages[5] == {"role": "tool", "content": "", "tool_call_id": "same"}


def test_one_episode_saved_alone_is_a_run(tmp_path):
    assert len(read_run(save(tmp_path, {"traj": history("u1a")}), 0).messages) == 4


def test_arguments_saved_as_an_object_become_text(tmp_path):
    messages = history("u1")
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"to": "Zürich"}
    run = read_run(save(tmp_path, tau_bench(messages)), 0)
    assert run.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"to": "Zürich"}'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_windows_saves_them_read_the_same(tmp_path, encoding, newline):
    document = tau_bench(tau_bench_messages(2))
    expected = read_run(save(tmp_path, document), 0)
    assert read_run(save(tmp_path, document, encoding, newline), 0) == expected
    assert expected.messages[1]["content"] == "Zürich, please."


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], "neither a tau-bench file"),
        ({"messages": history("ua")}, "neither a tau-bench file"),
        ({"history": None}, "no list of messages"),
        ([7, {"traj": []}], "run 0: it has no list of messages"),
        (tau_bench(history("su")), "no assistant reply"),
        (tau_bench([{"action": "run"}]), "message 0 has no role"),
        (tau_bench([*history("u"), {"role": "Assistant"}, *history("a")]), "message 1 has the role 'Assistant'"),
        (tau_bench([{"role": "user", "content": [{"type": "image_url"}]}]), "message 0 has content that is not text"),
        (tau_bench([*history("u"), {"role": "assistant", "tool_calls": [{}]}]), "message 1 has a tool call without"),
        (tau_bench([*history("u"), call("a"), result(None)]), "message 2 is a tool result that does not name"),
        (tau_bench([*history("u"), call("a"), *history("ua")]), "message 1 has a tool call with no result"),
    ],
)
def test_a_bad_recording_is_refused_with_its_place(tmp_path, document, words):
    with pytest.raises(LabError, match=words):
        read_run(save(tmp_path, document), 0)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "not valid JSON"), (b'[\n{"traj": ', "line 2"), (b'["Z\xfcrich"]', "at byte 3.*save it as UTF-8")],
)
def test_a_file_that_is_not_json_is_refused_with_its_place(tmp_path, content, words):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(LabError, match=words):
        read_run(tmp_path / "run.json", 0)


@pytest.mark.parametrize("number", [-1, 2])
def test_a_run_that_is_not_there_is_refused_with_the_range(tmp_path, number):
    with pytest.raises(LabError, match="2 runs, numbered 0 to 1"):
        read_run(save(tmp_path, tau_bench(history("ua"), history("ua"))), number)


def test_every_public_recording_reads(shared):
    lengths = [len(read_run(path, 0).messages) for path in sorted(shared("data/traces/swe-agent").iterdir())]
    assert lengths == [11, 23, 75, 35, 45]
    airline = shared("data/traces/tau-bench/gpt-4o-airline.json")
    assert [len(read_run(airline, number).messages) for number in range(24)][7] == 61
