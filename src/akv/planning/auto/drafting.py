"""One round in tokens, rendered apart from the history, and cut down if it cannot fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Self

from akv.planning.auto.lineage import Span
from akv.prompt import Message, OversizedError, Prompt, PromptError, Vocabulary

Render = Callable[[Sequence[Message]], Prompt]

_LEAST_LETTERS = 40  # at each end of a cut message
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}
_ASKED: list[Message] = [{"role": "user", "content": "."}]
_ANSWERED: list[Message] = [
    *_ASKED,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "."},
]


class Lead:
    """Stands in for all that comes before a round. Only its system prompt and last role bear on the round."""

    def __init__(self, render: Render, system: Sequence[Message] | None, *, after_result: bool = False) -> None:
        """With no `system`, not even an empty one, nothing comes before the round."""
        self.render = render
        self.messages = [] if system is None else [*system, *(_ANSWERED if after_result else _ASKED)]

    @cached_property
    def tokens(self) -> list[int]:
        return self.render(self.messages).tokens if self.messages else []


@dataclass(frozen=True)
class Draft:
    """Indices count from the round's first token, which follows the opening of its reply."""

    lead: Lead
    messages: Mapping[float, Message]  # by index in the request; one of our own lies between two
    reply: list[int] | None = None  # in place of the rendered reply
    unseen: Span = (0, 0)  # of that, to be dropped at once
    shown_letters: Mapping[int, int] = field(default_factory=dict)  # of the messages that were cut
    is_generated: bool = False  # its reply has the tokens that the engine chose

    @cached_property
    def prompt(self) -> Prompt:
        return self.lead.render([*self.lead.messages, *self.messages.values()])

    @cached_property
    def tokens(self) -> list[int]:
        return self.rendered_tokens if self.reply is None else self.reply + self.rendered_tokens[self.reply_stop :]

    @cached_property
    def rendered_tokens(self) -> list[int]:
        return self.prompt.tokens[len(self.lead.tokens) :]

    @cached_property
    def reply_stop(self) -> int:
        """As it is rendered."""
        return self.prompt.message_ends[len(self.lead.messages)] - len(self.lead.tokens) if self.lead.messages else 0

    @cached_property
    def ends(self) -> dict[float, int]:
        ends = self.prompt.message_ends[len(self.lead.messages) :]
        return {index: end + self._shift for index, end in zip(self.messages, ends, strict=True)}

    @property
    def size(self) -> int:
        try:
            return len(self.tokens) - (self.unseen[1] - self.unseen[0])
        except OversizedError as error:
            return error.estimated_tokens

    @property
    def _reply_alone(self) -> Self:
        """What follows the reply may be too large to render until it has been cut."""
        return replace(self, messages=dict(islice(self.messages.items(), 1)))

    @property
    def _shift(self) -> int:
        return -len(self.lead.tokens) + (0 if self.reply is None else len(self.reply) - self.reply_stop)

    def span(self, index: float, start: int, stop: int, *, touching: bool = False) -> Span | None:
        """The tokens of some letters of a message that is no reply, if the template lets them be found."""
        place = len(self.lead.messages) + list(self.messages).index(index)
        try:
            spans = self.prompt.text_spans(place, start, stop, touching=touching)
        except PromptError:
            return None
        return (spans[0][0] + self._shift, spans[-1][1] + self._shift) if spans else None

    def with_text(self, index: float, message: Message) -> Self:
        return replace(self, messages=dict(sorted({**self.messages, index: message}.items())))

    def as_generated(self, tokens: list[int], unseen: Span, vocabulary: Vocabulary) -> Self:
        """The reply's own tokens, and then the template's: the control tokens that end it, and white space."""
        alone, marks = self._reply_alone, vocabulary.structural_tokens
        rendered = alone.rendered_tokens[: alone.reply_stop]
        start = len(rendered)
        while start and (rendered[start - 1] in marks or vocabulary.token_bytes(rendered[start - 1]).isspace()):
            start -= 1
        if len(tokens) >= start and rendered[: len(tokens)] == tokens:
            return replace(self, is_generated=True)
        start = next((index for index in range(start, len(rendered)) if rendered[index] in marks), start)
        last = next((token for token in reversed(tokens) if not vocabulary.token_bytes(token).isspace()), None)
        if last in marks and last in rendered[start:]:  # such as the one that closes its calls
            start = rendered.index(last, start) + 1
        return replace(self, reply=tokens + rendered[start:], unseen=(unseen[0], unseen[1]), is_generated=True)

    def without_reply(self) -> Self:
        """Its results still need the names of its calls. A marker inside a call would be copied into real files."""
        first, reply = next(iter(self.messages.items()))
        calls = [call | {"function": call["function"] | {"arguments": {}}} for call in reply.get("tool_calls", ())]
        return replace(
            self.with_text(first, {"role": "assistant", "content": "", "tool_calls": calls}), reply=[], unseen=(0, 0)
        )

    def _size_near(self, room_tokens: int) -> int:
        """A guess, where there are too many letters to fit: no token has 64."""
        letters = sum(len(each["content"]) for each in self.messages.values() if each["role"] != "assistant")
        return letters // 4 if letters > 64 * room_tokens else self.size

    def within(self, room_tokens: int) -> Self:
        """Itself if it fits. If not it takes half the room: the middle of a log is worth less than a turn."""
        if self._size_near(room_tokens) <= room_tokens:
            return self
        draft, (_, *others) = self, self.messages
        reply_tokens = self._reply_alone.size if self.lead.messages else 0
        if reply_tokens > room_tokens // 2:
            draft, reply_tokens = self.without_reply(), 0
        goal_tokens = (room_tokens + reply_tokens) // 2
        spared = ("assistant",) if self.lead.messages else ("assistant", "system")
        whole = {n: each for n, each in self.messages.items() if each["role"] not in spared}
        crowded = set(list(whole)[not self.lead.messages : -1 - room_tokens // 4])  # no message has fewer tokens
        whole = {n: each for n, each in whole.items() if n not in crowded}
        draft = replace(draft, messages={n: each for n, each in draft.messages.items() if n not in crowded})
        letters = max((len(each["content"]) for each in whole.values()), default=0) // 2
        while (size := draft._size_near(room_tokens)) > room_tokens or (
            draft.shown_letters and size > goal_tokens and letters > 256
        ):
            if letters > _LEAST_LETTERS:
                letters = max(
                    _LEAST_LETTERS, int(0.95 * letters * (goal_tokens - reply_tokens) / (size - reply_tokens))
                )
                cut = {int(n): letters for n, each in whole.items() if len(each["content"]) > 3 * letters}
                shortened = {
                    n: each | {"content": shorten(each["content"], letters)} for n, each in whole.items() if n in cut
                }
                draft = replace(draft, messages={**draft.messages, **shortened}, shown_letters=cut)
            elif len(others := [n for n in others if n in whole]) > 1:
                left_out, others = set(others[: len(others) // 2]), others[len(others) // 2 :]
                draft = replace(draft, messages={n: each for n, each in draft.messages.items() if n not in left_out})
            elif self.lead.messages and draft.reply != []:
                draft = draft.without_reply()
            else:
                break
        return draft


def shorten(text: str, letters: int) -> str:
    """Its start and end."""
    if len(text) <= 2 * letters:
        return text
    return f"{text[:letters]}\n[{len(text) - 2 * letters:,} characters left out: too long]\n{text[-letters:]}"
