"""Finds where each message's text ends, in four renderings however long the history.

Rendering each prefix of the history would take quadratic time, and be wrong on templates that merge results or strip
reasoning. Instead a copy of the template prints a mark whenever an outermost loop takes up a message, and whenever
such a loop ends. Two checks stand between that and a guess: without its marks the copy's text must be the template's,
and a tag put in place of each message's content must come out inside that message's span.
"""

import re
from bisect import bisect_right
from dataclasses import replace
from functools import cache

from akv.prompt.errors import PromptError
from akv.prompt.messages import Message
from akv.prompt.template import Template
from akv.prompt.vocabulary import MARK

_STATEMENT = re.compile(
    r"\{#.*?#\}|(?P<body>\{%[-+]?\s*(?P<keyword>for|endfor|macro|endmacro)\b\s*(?P<item>\w*).*?)(?P<close>[-+]?%\})",
    re.DOTALL,
)
_MARKS = re.compile(f"{MARK}([0-9]*){MARK}")
_TAG = re.compile("akvtag([0-9]+)x")


def find_message_ends(template: Template, messages: list[Message], text: str, turn_end: str) -> list[int]:
    """The offset in `text`, the rendering with its generation prompt, just past each message."""
    traced_text, ends, loop_end = _trace(template, messages, turn_end)
    if traced_text != text:
        raise _unknown("cannot be traced")
    _check_contents_stay_in_place(template, messages, turn_end)
    history = template.write(messages, generation_prompt=False)
    # Some templates close a finished conversation differently from one that awaits a reply.
    history_end = len(history) if text.startswith(history) else loop_end
    if history_end is None:
        raise _unknown("does not set its generation prompt apart")
    return [min(end, history_end) for end in ends]


def _check_contents_stay_in_place(template: Template, messages: list[Message], turn_end: str) -> None:
    tagged = [message | {"content": message["content"] and f"akvtag{index}x"} for index, message in enumerate(messages)]
    text, ends, _ = _trace(template, tagged, turn_end)
    if any(bisect_right(ends, tag.start()) != int(tag[1]) for tag in _TAG.finditer(text)):
        raise _unknown("writes one message inside another")


def _trace(template: Template, messages: list[Message], turn_end: str) -> tuple[str, list[int], int | None]:
    """The text; where each message ends, the last at the end of the text; and where the last loop wrote last."""
    marked = [message | {"akv_mark": f"{MARK}{index}{MARK}"} for index, message in enumerate(messages)]
    tracer = replace(template, source=_with_marks(template.source))
    head, *pieces = _MARKS.split(tracer.write(marked, generation_prompt=True))
    text = head + "".join(pieces[1::2])
    ends: list[int] = []
    offset, loop_end = len(head), None
    for mark, piece in zip(pieces[::2], pieces[1::2], strict=True):
        if mark and piece:
            index = int(mark)
            if index < len(ends):
                raise _unknown("writes messages out of order")
            if loop_end is None:
                ends = _split_opening(text[:offset], index, turn_end)
            ends += [offset] * (index - len(ends))
            loop_end = offset + len(piece)
        offset += len(piece)
    if loop_end is None:
        ends = _split_opening(text, len(messages), turn_end)
    return text, ends + [len(text)] * (len(messages) - len(ends)), loop_end


def _split_opening(opening: str, count: int, turn_end: str) -> list[int]:
    """The ends between the messages written before any loop, as Llama 3.1 writes two when there are tools."""
    if count < 2:
        return []
    ends = [found.end() for found in re.finditer(re.escape(turn_end), opening)] if turn_end else []
    if len(ends) != count:
        raise _unknown("merges the first messages")
    return ends[:-1]


@cache
def _with_marks(source: str) -> str:
    depth = 0

    def instrument(statement: re.Match[str]) -> str:
        nonlocal depth
        keyword, item = statement["keyword"], statement["item"]
        if keyword:
            depth += -1 if keyword.startswith("end") else 1
        if keyword == "for" and depth == 1:
            mark = f"{item}.akv_mark if {item} is mapping and 'akv_mark' in {item} else ''"
        elif keyword == "endfor" and depth == 0:
            mark = f"'{MARK}{MARK}'"
        else:
            return statement[0]
        # The empty statement takes over the original's closing delimiter, which decides what white space survives.
        return statement["body"] + "%}{{ " + mark + " }}{% if false %}{% endif " + statement["close"]

    return _STATEMENT.sub(instrument, source)


def _unknown(reason: str) -> PromptError:
    return PromptError(
        f"Cannot tell which tokens belong to which message: on this history the model's chat template {reason}.",
        "messages",
    )
