"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from akv.prompt.replies.markers import any_of

ANY_TEXT = "/(?s:.*)/"

# As `tojson` spells it, so that a call comes back in the next prompt as the same tokens.
_JSON_SPELLING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Methods return expressions, and define the rules that those refer to.

    llguidance lets no text match a control token, so a marker that is one, as given in `controls`, goes by number.
    """

    def __init__(self, controls: Mapping[str, int]):
        self._controls = controls
        self._splitter = re.compile(f"({any_of(tuple(controls))})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body.strip() or '""')

    def terminal(self, body: str) -> str:
        return self._named("terminal", body)

    def literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._controls[p]}]>" if p in self._controls else string(p) for p in pieces) or '""'

    def until(self, text: str, end: str) -> str:
        """The terminal `text` and then the literal `end`. The lexer is greedy, and would take `end` as more text."""
        first, *rest = self._splitter.split(end)
        body = f"{text} {string(first)}" if first else text
        if rest:
            return f"{self.terminal(body)} {self.literal(''.join(rest))}"
        return self._named("lazy", self.terminal(body))

    def text_without(self, *markers: str, pattern: str = "") -> str:
        """A terminal for any text that has none of the markers in it, and is not matched by `pattern`."""
        text = ANY_TEXT
        if markers := tuple(dict.fromkeys(filter(None, markers))):
            # A family's markers start with one sign, which none has twice. Looking only behind that sign takes far
            # fewer lexer states than the plain negation of "any text, a marker, any text".
            [sign] = {marker[0] for marker in markers}
            plain, rests = regex(f"[^{re.escape(sign)}]*"), either([string(marker[1:]) for marker in markers])
            text = f"{plain} ({string(sign)} ({plain} & ~({rests} {ANY_TEXT})))*"
        return self.terminal(f"({text}) & ~({pattern})" if pattern else text)

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_SPELLING | {"lenient": lenient}}))

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
