"""Orders the work of scoring many replies, so that what their histories share is computed once. Integers only."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from akv.system.cache.history import History, Operation
from akv.system.cache.runs import Ints, common_length


class Question:
    """How likely are these tokens, as the reply to this history?"""

    def __init__(self, history: History, reply: Sequence[int]) -> None:
        self.operations = {_symbol(operation): operation for operation in history.operations}
        edges = (np.array([_symbol(e)]) if isinstance(e, Operation) else e for e in history.edges())
        # Tokens stand for themselves, and operations are negative.
        self.symbols: Ints = np.concatenate([*edges, np.array(reply)])
        self.reply_start = len(self.symbols) - len(reply)
        self.key = hashlib.sha256(b"%d " % self.reply_start + self.symbols.tobytes()).digest()


@dataclass(frozen=True, slots=True)
class Append:
    tokens: Ints


@dataclass(frozen=True, slots=True)
class Score:
    tokens: Ints
    key: bytes


@dataclass(frozen=True, slots=True)
class Fork:
    """Go on with a copy of the state."""


@dataclass(frozen=True, slots=True)
class Return:
    """Go back to the state as it was at the matching fork."""


Step = Append | Operation | Score | Fork | Return


def plan(questions: Sequence[Question], done: int = 0) -> Iterator[Step]:
    """Answers distinct questions whose first `done` symbols are the same, and are already in the state."""
    while questions:
        first = questions[0]
        shared = done + min(common_length(first.symbols[done:], q.symbols[done : q.reply_start]) for q in questions)
        yield from _advance(first, done, shared)
        # The largest branch takes the state itself, so the copies alive at once are at most log2 of the questions.
        *smaller, (answered, questions) = sorted(_branches(questions, shared), key=lambda branch: len(branch[1]))
        for other, followers in smaller:
            yield Fork()
            yield from _answer(other)
            yield from plan(followers, len(other.symbols) if other else shared)
            yield Return()
        yield from _answer(answered)
        done = len(answered.symbols) if answered else shared


def _answer(question: Question | None) -> Iterator[Score]:
    if question:
        yield Score(question.symbols[question.reply_start :], question.key)


def _branches(questions: Sequence[Question], shared: int) -> list[tuple[Question | None, list[Question]]]:
    """Each is the question whose reply comes next, if there is one, and the questions that go on after it."""
    due: dict[Question, list[Question]] = {q: [] for q in questions if q.reply_start == shared}
    by_next_symbol: dict[int, list[Question]] = defaultdict(list)
    for question in questions:
        if question not in due:
            leader = next((each for each in due if _goes_on_from(each, question)), None)
            (due[leader] if leader else by_next_symbol[question.symbols[shared]]).append(question)
    return [*due.items(), *((None, group) for group in by_next_symbol.values())]


def _goes_on_from(leader: Question, question: Question) -> bool:
    """Scoring a reply does not predict the token after it, so a token must come between two replies."""
    start, stop = leader.reply_start, len(leader.symbols)
    between = question.symbols[stop : question.reply_start]
    return bool((between >= 0).any()) and np.array_equal(question.symbols[start:stop], leader.symbols[start:])


def _advance(question: Question, start: int, stop: int) -> Iterator[Append | Operation]:
    for place in [*(start + np.flatnonzero(question.symbols[start:stop] < 0)), stop]:
        if start < place:
            yield Append(question.symbols[start:place])
        if place < stop:
            yield question.operations[question.symbols[place]]
        start = place + 1


def _symbol(operation: Operation) -> int:
    numbers = np.array([operation.reposition, *(edge for span in operation.drop for edge in span)], dtype=np.int64)
    return -1 - int.from_bytes(hashlib.sha256(numbers.tobytes()).digest()[:8]) // 2
