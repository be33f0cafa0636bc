"""Reads recorded agent runs into plain OpenAI chat messages."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from akv.agent import CachePolicy, JsonDict, ToolCall
from akv.agent._turns import ROLES
from akv.lab.errors import LabError


@dataclass(frozen=True, slots=True)
class Run:
    """A recorded conversation, up to its last assistant message: what follows that was never sent to a model."""

    file_name: str
    format: str
    number: int
    runs_in_file: int
    messages: list[JsonDict]
    tools: list[JsonDict] = field(default_factory=list)
    task: str = ""
    name: str = ""
    results_are_user_messages: bool = False
    request_marker: str | None = None


def read_runs(paths: Sequence[Path], note: Callable[[str], None] | None = None) -> list[Run]:
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    runs = []
    for file in filter(lambda file: not file.is_dir(), files):
        try:
            runs += [read_run(file, number) for number in range(read_run(file, 0).runs_in_file)]
        except LabError as error:
            if file in paths:
                raise
            note(str(error)) if note else print(error, file=sys.stderr)
    return runs


def read_run(path: Path, number: int) -> Run:
    format_name, runs = _recognise(path, _load(path))
    if not 0 <= number < len(runs):
        held = "one run, number 0" if len(runs) == 1 else f"{len(runs)} runs, numbered 0 to {len(runs) - 1}"
        raise LabError(f"there is no run {number}: {path} holds {held}")
    try:
        name = f"{path.name}#{number}" if len(runs) > 1 else path.name
        return Run(path.name, format_name, number, len(runs), _conversation(runs[number]), task=name, name=name)
    except ValueError as error:
        raise LabError(f"{path}, run {number}: {error}") from error


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LabError(
            f"{path} is not valid {error.encoding} text (at byte {error.start}); save it as UTF-8"
        ) from error
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is not valid JSON: {error}") from error


def _recognise(path: Path, document: Any) -> tuple[str, list[Any]]:
    """The format's name, and each run's messages as recorded."""
    if isinstance(document, dict) and "history" in document:
        return "SWE-agent", [document["history"]]
    episodes = document if isinstance(document, list) else [document]
    if any(isinstance(episode, dict) and "traj" in episode for episode in episodes):
        return "tau-bench", [episode.get("traj") if isinstance(episode, dict) else None for episode in episodes]
    raise LabError(
        f"{path} is neither a tau-bench file (a list of episodes, each with 'traj') "
        "nor a SWE-agent one (an object with 'history')"
    )


def _conversation(recorded: Any) -> list[JsonDict]:
    if not isinstance(recorded, list):
        raise ValueError("it has no list of messages")
    messages = []
    for message_id, message in enumerate(recorded):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise ValueError(f"message {message_id} {error}") from error
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2:
        raise ValueError("it has no assistant reply to replay")
    # Find a call without its result now, not minutes into the replay. The last reply needs none.
    CachePolicy().process({"messages": messages[:-1]})
    return messages


def _message(recorded: Any) -> JsonDict:
    if not isinstance(recorded, dict) or "role" not in recorded:
        raise ValueError("has no role")
    if recorded["role"] not in ROLES:
        raise ValueError(f"has the role {recorded['role']!r}; the roles are {', '.join(ROLES)}")
    message = {"role": recorded["role"], "content": _text(recorded.get("content"))}
    if message["role"] == "assistant" and (calls := recorded.get("tool_calls")):
        message["tool_calls"] = _calls(calls)
    if message["role"] == "tool":
        match recorded:
            case {"tool_call_id": str(call_id)} | {"tool_call_ids": [str(call_id)]}:
                message["tool_call_id"] = call_id
            case _:
                raise ValueError("is a tool result that does not name exactly one call")
    return message


def _text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text, parts))
    raise ValueError("has content that is not text")


def _calls(recorded: Any) -> list[JsonDict]:
    calls = []
    for call in recorded if isinstance(recorded, list) else [recorded]:
        match call:
            case {"id": str(call_id), "function": {"name": str(name), "arguments": str() | dict() as arguments}}:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                calls.append(ToolCall(call_id, name, text).as_openai())
            case _:
                raise ValueError("has a tool call without an id, a function name or arguments")
    return calls
