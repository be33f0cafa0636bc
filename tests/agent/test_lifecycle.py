"""The lifecycle that an independent test ran against akv-agent 0.2.0, with the figures that it published."""

import json

import pytest

from akv.agent import CachePolicy
from akv.agent.backends.chat import send_chat_request
from akv.agent.policies import TurnReposition, TurnSelection, TurnTrigger

TOOL = {
    "type": "function",
    "function": {
        "name": "read_record",
        "description": "Read a synthetic local record",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
    },
}
DROP = CachePolicy(trigger=TurnTrigger(), selector=TurnSelection(1), reposition=TurnReposition())


class Agent:
    def __init__(self, policy, url):
        self.policy, self.url = policy, url
        self.messages, self.history, self.calls = [], None, 0

    def step(self, text, record=None):
        self.messages.append({"role": "user", "content": text})
        if record:
            self.calls += 1
            id = f"call-{self.calls}"
            function = {"name": "read_record", "arguments": json.dumps({"name": record})}
            call = {"id": id, "type": "function", "function": function}
            self.messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            self.messages.append({"role": "tool", "tool_call_id": id, "content": f"{record}:{record * 1024}"})
        payload = {
            "model": "synthetic-offline",
            "messages": self.messages,
            "tools": [TOOL],
            "stream": True,
            "max_completion_tokens": 32,
        }
        payload, self.history = self.policy.process(payload, cache_operation_history=self.history, api_style="sglang")
        self.messages.append(send_chat_request(self.url, payload).message.as_openai())


def lifecycle(policy, recorder, gap):
    recorder.requests = []
    agent = Agent(policy, recorder.url)
    agent.step("Inspect records", "A")
    agent.step("Inspect B", "B")
    for idle in range(gap):
        agent.step(f"idle-{idle}")
    agent.step("Inspect A again", "A")
    return recorder.requests


@pytest.mark.parametrize(
    ("gap", "requests", "baseline_bytes", "drop_bytes", "last_id"),
    [(0, 3, 8_820, 8_954, 10), (2, 5, 15_096, 15_330, 14), (5, 8, 25_110, 25_494, 20)],
)
def test_the_published_figures_come_out(recorder, gap, requests, baseline_bytes, drop_bytes, last_id):
    baseline, drop = lifecycle(CachePolicy(), recorder, gap), lifecycle(DROP, recorder, gap)

    assert len(baseline) == len(drop) == requests
    assert sum(len(request.body) for request in baseline) == baseline_bytes
    assert sum(len(request.body) for request in drop) == drop_bytes
    assert drop[-1].json["drop_message"] == {"6": [2], str(last_id): [6]}
    assert drop[-1].json["reposition"] == [2, 6, last_id]
    assert [request.json["messages"] for request in drop] == [request.json["messages"] for request in baseline]
    assert drop[-1].json["messages"][2]["content"] == "A:" + "A" * 1024
    for request in drop[1:-1]:
        assert (request.json["drop_message"], request.json["reposition"]) == ({"6": [2]}, [2, 6])


@pytest.mark.parametrize("policy", [CachePolicy(), DROP])
def test_a_changed_first_message_is_refused_before_any_http(recorder, policy):
    agent = Agent(policy, recorder.url)
    agent.step("Inspect records", "A")
    agent.messages[0]["content"] = "Something else"
    with pytest.raises(ValueError, match="same history prefix"):
        agent.step("Inspect B", "B")
    assert len(recorder.requests) == 1
