"""What a reply is made of."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str  # whole, as JSON text, or as the model wrote them if they are malformed


Delta = Text | Reasoning | Call
