"""Makes a transcript one that a server accepts, and works out what its log does not say."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

from akv.agent import JsonDict
from akv.agent.language import RESULT_IN_TEXT, SMOLAGENTS_REQUEST
from akv.agent.payloads import canonical_json
from akv.lab.traces.transcript import LoggedRun, NothingToReplayError

_CALL_IN_TEXT = re.compile(r"<function=|<tool_call>|```mswea_bash_command|^Calling tools:$", re.MULTILINE)


def mend(transcript: LoggedRun) -> None:
    """Ends the messages at the last reply, and gives every earlier call exactly one result, right after it."""
    messages = transcript.messages
    last_reply = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    if not last_reply:
        raise NothingToReplayError("it has no assistant reply to replay")
    turns = _turns(transcript, messages[: last_reply + 1])
    for turn in turns[:-1]:
        for _, call_id in turn.waiting:
            transcript.changes.add("a call with no result is given an empty one")
            turn.messages.append({"role": "tool", "content": "", "tool_call_id": call_id})
    transcript.messages = [message for turn in turns for message in turn.messages]
    has_calls = any(len(turn.messages) > 1 for turn in turns)
    transcript.results_are_user_messages = not has_calls and (
        transcript.results_are_user_messages or _reads_as_calls_in_text(transcript.messages)
    )


def tasks_of(transcripts: Sequence[LoggedRun]) -> list[str]:
    """Failing an id in its log, a run has the task of one whose opening requests it starts with.

    So a run joins its task's runs in another format, and a run that goes on from a summary joins its first part.
    """
    openings = [_opening_digests(each) for each in transcripts]
    tasks = {digests[-1]: digests[-1] for digests in openings}
    tasks |= {digests[-1]: each.task for each, digests in zip(transcripts, openings, strict=True) if each.task}
    return [
        each.task or next(tasks[digest] for digest in digests if digest in tasks)
        for each, digests in zip(transcripts, openings, strict=True)
    ]


def _opening_digests(transcript: LoggedRun) -> list[str]:
    """Of the first user message before any reply, of the first two, and so on."""
    opening = takewhile(lambda message: message["role"] != "assistant", transcript.messages)
    requests = [each["content"] for each in opening if each["role"] == "user" and each["content"].strip()]
    words = (unicodedata.normalize("NFC", each).split() for each in requests or [_first_request(transcript)])
    return [hashlib.sha256(canonical_json(each)).hexdigest()[:16] for each in accumulate(words)]


def request_marker_of(transcript: LoggedRun) -> str | None:
    marked = transcript.results_are_user_messages and _first_request(transcript).startswith(SMOLAGENTS_REQUEST)
    return SMOLAGENTS_REQUEST if marked else None


class _Exchange:
    """A message, and the results of its calls."""

    def __init__(self, message: JsonDict) -> None:
        self.waiting: list[tuple[str, str]] = []  # each call's id as recorded, and one that is fit to send
        if calls := message.get("tool_calls"):
            taken = {call["id"] for call in calls}
            for call in calls:
                call_id = call["id"]
                if not call_id or any(call_id == recorded for recorded, _ in self.waiting):
                    spares = (f"call_{number}" for number in range(2 * len(calls)))
                    taken.add(call_id := next(spare for spare in spares if spare not in taken))
                self.waiting.append((call["id"], call_id))
            renamed = [call | {"id": call_id} for call, (_, call_id) in zip(calls, self.waiting, strict=True)]
            message = message | {"tool_calls": renamed}
        self.messages = [message]

    def takes(self, result: JsonDict) -> bool:
        """A result that names no call answers the first that waits."""
        for at, (recorded, call_id) in enumerate(self.waiting):
            if result["tool_call_id"] == recorded or not result["tool_call_id"] or not recorded:
                del self.waiting[at]
                self.messages.append(result | {"tool_call_id": call_id})
                return True
        return False


def _turns(transcript: LoggedRun, messages: list[JsonDict]) -> list[_Exchange]:
    turns: list[_Exchange] = []
    replies: list[_Exchange] = []
    for message in messages:
        if message["role"] == "tool":
            # Agents use an id again, so the latest call comes first.
            if any(turn.takes(message) for turn in reversed(replies if message["tool_call_id"] else replies[-1:])):
                continue
            transcript.changes.add("a result that answers no recorded call is read as a user message")
            transcript.results_are_user_messages = True
            message = {"role": "user", "content": message["content"]}
        turns.append(_Exchange(message))
        if message["role"] == "assistant":
            replies.append(turns[-1])
    return turns


def _reads_as_calls_in_text(messages: list[JsonDict]) -> bool:
    """Whether most user messages that follow a reply are a tool's, and not a person's."""
    answers = [
        bool(RESULT_IN_TEXT.match(answer["content"]) or _CALL_IN_TEXT.search(reply["content"]))
        for reply, answer in pairwise(messages)
        if (reply["role"], answer["role"]) == ("assistant", "user")
    ]
    return 2 * sum(answers) > len(answers)


def _first_request(transcript: LoggedRun) -> str:
    return next((message["content"] for message in transcript.messages if message["role"] == "user"), "")
