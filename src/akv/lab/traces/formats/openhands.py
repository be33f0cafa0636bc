"""OpenHands' events: the agent's actions and the observations that answer them, among events that no model saw."""

import json
from typing import Any

from akv.agent import JsonDict
from akv.lab.traces.formats import chat
from akv.lab.traces.recording import Recording, read_each, task_name

_UNSEEN = ("null", "agent_state_changed", "change_agent_state")


def is_event(entry: Any) -> bool:
    return isinstance(entry, dict) and "source" in entry and ("action" in entry or "observation" in entry)


def recognises(record: JsonDict) -> bool:
    return isinstance(history := record.get("history"), list) and any(map(is_event, history))


def read(record: JsonDict) -> Recording:
    recording = Recording("OpenHands", task=task_name(record.get("instance_id")))
    to_come: list[str] = []  # each of a reply's calls is an action of its own, and repeats the whole reply

    def read_event(event: JsonDict) -> None:
        kind, metadata = event.get("action") or event["observation"], event.get("tool_call_metadata")
        if metadata and "action" not in event:
            recording.result(metadata["tool_call_id"], event.get("content"))
        elif metadata:
            if metadata["tool_call_id"] not in to_come:
                chat.read_message(recording, metadata["model_response"]["choices"][0]["message"])
                to_come[:] = [call["id"] for call in recording.messages[-1].get("tool_calls", ())]
            to_come[:] = [call_id for call_id in to_come if call_id != metadata["tool_call_id"]]
        elif kind in ("recall", "condensation", "condensation_request"):
            recording.changes.add(f"OpenHands' {kind} events are left out")
        elif kind not in _UNSEEN:
            _read_plain_event(recording, kind, event)

    read_each(record["history"], "event", read_event)
    return recording


def _read_plain_event(recording: Recording, kind: str, event: JsonDict) -> None:
    arguments, by_agent = event.get("args") or {}, event.get("source") == "agent"
    if "action" not in event:
        recording.say("user", event.get("content"))
    elif kind == "system":
        recording.say("system", arguments.get("content"))
        recording.offer(arguments.get("tools"))
    elif kind == "message":
        images = [{"type": "image"} for _ in arguments.get("image_urls") or ()]
        recording.say("assistant" if by_agent else "user", [arguments.get("content"), *images])
    else:
        recording.changes.add("an action whose reply was not recorded is read as the JSON of its arguments")
        recording.results_are_user_messages |= by_agent
        recording.say("assistant" if by_agent else "user", json.dumps({kind: arguments}, ensure_ascii=False))
