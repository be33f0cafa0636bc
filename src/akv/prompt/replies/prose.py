"""Gives out a reply's deltas, less the white space around markup and all that follows a stop string."""

from collections.abc import Iterable

from akv.prompt.replies.deltas import Call, Delta, Reasoning, Text
from akv.prompt.reply_text import StopStrings

Kind = type[Text] | type[Reasoning]


class Prose:
    def __init__(self, stop: Iterable[str]):
        self._stop = StopStrings(stop)
        self._deltas: list[Delta] = []
        self._space: list[str] = []  # held until it is known whether markup follows
        self._after_markup = False
        self._begun: set[Kind] = set()

    @property
    def stop_string(self) -> str | None:
        return self._stop.met

    def write(self, kind: Kind, text: str) -> None:
        words = text.rstrip()
        if words:
            # Where markup parted two stretches of text, they must not run together into one word.
            joint = "\n" if kind in self._begun else ""
            self._give(kind, joint + words.lstrip() if self._after_markup else "".join(self._space) + words)
            self._space, self._after_markup = [], False
            self._begun.add(kind)
        self._space.append(text[len(words) :])

    def release_space(self) -> None:
        """No markup follows the text so far."""
        if not self._after_markup:
            self._give(Text, "".join(self._space))
        self._space = []

    def mark(self) -> None:
        """Markup, or the end of the reply, comes here."""
        self._space, self._after_markup = [], True
        if held := self._stop.flush():
            self._deltas.append(Text(held))

    def call(self, call: Call) -> None:
        self.mark()
        if not self.stop_string:
            self._deltas.append(call)

    def take(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _give(self, kind: Kind, text: str) -> None:
        if not self.stop_string and (text := self._stop.release(text) if kind is Text else text):
            self._deltas.append(kind(text))
