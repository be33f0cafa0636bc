"""From generated tokens to text, reasoning and calls, for any family that `formats` can describe."""

import re
from collections.abc import Callable, Mapping, Sequence

from akv.prompt.replies.arguments import read_arguments
from akv.prompt.replies.calls import read_calls
from akv.prompt.replies.deltas import Call, Delta, Reasoning, Text
from akv.prompt.replies.formats import KEY, Family, Fenced, Json, Tagged
from akv.prompt.replies.markers import any_of, markers
from akv.prompt.replies.prose import Prose
from akv.prompt.replies.schemas import Tool
from akv.prompt.reply_text import ReplyText
from akv.prompt.vocabulary import Vocabulary


class ReplyParser:
    """Each state is a method that reads up to one of its markers, and returns whether there is more to do.

    Only what may be the start of a marker is ever read twice, so the time is linear and cuts make no difference.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        family: Family,
        silent_markers: Mapping[int, str],
        opening: str,
        tools: Mapping[str, Tool],
        stop: Sequence[str],
    ):
        self._calls, self._reasoning, self._channels = family.calls, family.reasoning, family.channels
        self._tools = tools
        self._decoder = ReplyText(vocabulary, spoken=silent_markers)
        self._silent = tuple(silent_markers.values())  # left out of text, as ever, where they mark nothing
        self._prose = Prose(stop)
        self._unread = ""
        self._final = False
        self._block: list[str] = []  # the header or call so far
        self._recipient = ""  # the tool that the last header named
        self._heeds_quotes = True

        self._text_markers: dict[str, Callable[[str], None]] = {}
        self._start_markers: dict[str, Callable[[str], None]] = {}  # these count only where no text precedes them
        if calls := self._calls:
            self._text_markers |= dict.fromkeys(calls.wrappers, self._pass_markup)
            if calls.open:
                self._text_markers |= {calls.open: self._open_call, calls.close: self._pass_markup}
            elif not calls.channels:
                self._start_markers["{"] = self._open_call
        if channels := self._channels:
            self._text_markers |= {**dict.fromkeys(channels.opens, self._open_header), channels.end: self._pass_markup}
            self._start_markers[channels.recipient] = self._open_header
        elif reasoning := self._reasoning:
            self._start_markers |= {reasoning.open: self._open_reasoning, reasoning.close: self._pass_markup}
        self._text_markers.pop("", None)

        self._state: Callable[[], bool] = self._at_start if self._start_markers else self._in_text
        match self._reasoning and self._reasoning.state_after(opening):
            case "open":
                self._open_reasoning("")
            case "closed":
                self._prose.mark()

    @property
    def stop_string(self) -> str | None:
        """The one that was met. They are looked for in text only, not in reasoning or calls."""
        return self._prose.stop_string

    def add(self, token: int) -> list[Delta]:
        self._read(self._decoder.add(token))
        return self._prose.take()

    def finish(self, *, cut: bool) -> list[Delta]:
        """`cut` says that the output limit ended the reply, and not the model."""
        rest = self._decoder.finish()
        if cut and self._unread and len(self._unread + rest) > 1:  # part of a marker; one letter may as well be text
            self._unread = rest = ""
            if not self._call_is_open:
                self._prose.mark()
        self._final = True
        self._read(rest)
        if self._state == self._in_quotes and not cut:
            # The model left a string open, which has hidden every marker since.
            opener, *hidden = self._block
            self._block, self._heeds_quotes, self._state = [opener], False, self._in_call
            self._read("".join(hidden))
        if self._call_is_open:
            self._close_call("", cut=cut)
        if self._state in (self._at_start, self._in_text):
            self._prose.release_space()
        self._prose.mark()
        return self._prose.take()

    @property
    def _call_is_open(self) -> bool:
        return self._state in (self._in_call, self._in_quotes, self._after_tag)

    def _read(self, text: str) -> None:
        self._unread += text
        while self._unread and self._state():
            pass

    def _up_to(self, *texts: str) -> tuple[str, str]:
        text, marker, self._unread = markers(*texts).split(self._unread, final=self._final)
        return text, marker

    def _take_space(self) -> str:
        unread, self._unread = self._unread, self._unread.lstrip()
        return unread.removesuffix(self._unread)

    def _at_start(self) -> bool:
        self._prose.write(Text, self._take_space())
        actions = self._start_markers | self._text_markers
        text, marker, rest = markers(*actions).split(self._unread, final=self._final)
        if text:
            self._state = self._in_text
        elif marker:
            self._unread = rest
            actions[marker](marker)
        return bool(text or marker)

    def _in_text(self) -> bool:
        text, marker = self._up_to(*self._text_markers, *self._silent)
        self._prose.write(Text, text)
        if not self._text_markers:
            self._prose.release_space()
        elif marker in self._text_markers:
            self._text_markers[marker](marker)
        return bool(marker)

    def _in_reasoning(self) -> bool:
        assert self._reasoning
        text, marker = self._up_to(self._reasoning.close, *self._silent)
        self._prose.write(Reasoning, text)
        if marker == self._reasoning.close:
            self._pass_markup(marker)
        return bool(marker)

    def _in_header(self) -> bool:
        assert self._channels
        text, marker = self._up_to(self._channels.close)
        self._block.append(text)
        if marker:
            header = "".join(self._block)
            recipient = re.search(re.escape(self._channels.recipient) + r"([^\s<]+)", header)
            if recipient and self._calls:
                self._recipient = recipient[1].removeprefix(self._channels.namespace)
                self._open_call("")
            else:
                reasons = self._reasoning and self._channels.reasoning in header
                self._state = self._in_reasoning if reasons else self._in_text
        return bool(marker)

    def _in_call(self) -> bool:
        assert self._calls
        quote = _quotes(self._calls.arguments)[0] if self._heeds_quotes else ""
        text, marker = self._up_to(quote, self._calls.close, self._calls.open, *self._calls.wrappers)
        self._block.append(text)
        if marker and marker == quote:
            self._block.append(marker)
            self._state = self._in_quotes
        elif marker and marker == self._calls.close:
            self._close_call(marker)
        elif marker:  # the model forgot to close this call
            self._close_call("")
            self._text_markers[marker](marker)
        return bool(marker)

    def _in_quotes(self) -> bool:
        assert self._calls
        _, close, *escapes = _quotes(self._calls.arguments)
        text, marker = self._up_to(close, *escapes)
        self._block.append(text + marker)
        if marker == close:
            self._state = self._after_tag if isinstance(self._calls.arguments, Tagged) else self._in_call
        return bool(marker)

    def _after_tag(self) -> bool:
        """Tagged values have no escapes, so a closing tag is part of the value unless markup follows it."""
        assert self._calls
        self._block.append(self._take_space())
        following = markers(_quotes(self._calls.arguments)[0], self._calls.close)
        text, marker, _ = following.split(self._unread, final=self._final)
        if text or marker:
            self._state = self._in_quotes if text else self._in_call
        return bool(text or marker)

    def _pass_markup(self, marker: str) -> None:
        self._prose.mark()
        self._state = self._at_start

    def _open_reasoning(self, marker: str) -> None:
        self._prose.mark()
        self._state = self._in_reasoning

    def _open_header(self, marker: str) -> None:
        self._prose.mark()
        self._block, self._state = [marker], self._in_header

    def _open_call(self, marker: str) -> None:
        self._block, self._state = [marker], self._in_call

    def _close_call(self, marker: str, *, cut: bool = False) -> None:
        assert self._calls
        block = "".join(self._block)
        if self._recipient:
            name, self._recipient = self._recipient, ""
            read: list[Call | Text] | None = [] if cut else [Call(name, read_arguments(block, Json(), None))]
        else:
            read = read_calls(block, self._calls, self._tools, cut=cut)
        if read is None:
            self._prose.write(Text, re.sub(any_of(self._silent), "", block + marker))
            self._state = self._in_text
            return
        self._pass_markup(marker)
        for each in read:
            if isinstance(each, Call):
                self._prose.call(each)
            else:
                self._prose.write(Text, each.text)


def _quotes(syntax: Json | Tagged | Fenced) -> tuple[str, ...]:
    """What opens a value in which markers are text, what closes it, and the escapes that do not."""
    if isinstance(syntax, Tagged):
        return syntax.head.partition(KEY)[0], syntax.tail.strip()
    return (syntax.fence, syntax.fence) if isinstance(syntax, Fenced) else ('"', '"', '\\"', "\\\\")
