"""Small recorded runs, shaped as tau-bench and SWE-agent save them."""

import json


def tau_bench_messages(turns=9, result_bytes=260):
    messages = [{"role": "system", "content": "You book flights."}, {"role": "user", "content": "Zürich, please."}]
    for turn in range(turns):
        call = {"function": {"arguments": json.dumps({"n": turn}), "name": "find"}, "id": "same", "type": "function"}
        content = "" if turn == 1 else (f"flight {turn} " * result_bytes)[:result_bytes]
        messages.append({"content": None, "role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "same", "name": "find", "content": content})
    return [*messages, {"role": "assistant", "content": "Booked."}, {"role": "user", "content": "###STOP###"}]


def tau_bench(*runs):
    return [{"task_id": number, "reward": 1.0, "traj": messages} for number, messages in enumerate(runs)]


def swe_agent():
    def action(text):
        call = {"index": 1, "function": {"arguments": "{}", "name": "bash"}, "id": "c1", "type": "function"}
        return {"role": "assistant", "content": text, "thought": text, "agent": "main", "tool_calls": [call]}

    parts = [{"type": "text", "text": "OBSERVATION:\n"}, {"type": "text", "text": "a.py"}]
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}], "message_type": "observation"},
        action("Look."),
        {"role": "tool", "content": parts, "tool_call_ids": ["c1"], "cache_control": {"type": "ephemeral"}},
        action("Submit."),
    ]
    return {"trajectory": [], "history": history}


def save(folder, document, encoding="utf-8", newline="\n"):
    path = folder / "recording"
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding=encoding, newline=newline)
    return path
