"""Adds a request's new rounds to its lineage: makes room for each, and tells the model what that cost."""

import json
from collections.abc import Collection, Iterator, Set
from dataclasses import replace
from functools import cached_property

from akv.agent.language import (
    RESULT_IN_TEXT,
    SMOLAGENTS_REQUEST,
    MessageKind,
    Policy,
    read_kinds,
    settings_of,
    with_user_results,
)
from akv.planning.auto.drafting import Draft, Lead, Render, shorten
from akv.planning.auto.forgetting import names_in, victims
from akv.planning.auto.lineage import Lineage, Piece, PieceKind, Reminder
from akv.planning.auto.matching import REMINDER, SentHistory, digest, without
from akv.planning.auto.recall import text_of
from akv.planning.auto.telling import Teller
from akv.planning.plan import Happenings
from akv.prompt import Message, Vocabulary
from akv.system.contract import TooLongError, Traits

# How full the room is left when something must go: the more an operation costs, the more goes at once.
_LEFT_FULL = {"free": 1.0, "copied": 0.75, "refused": 0.6}
_LEAST_ROOM_TOKENS = 8
_LEAST_RESULT_TOKENS = 128
_KINDS = {
    MessageKind.REPLY: PieceKind.REPLY,
    MessageKind.RESULT: PieceKind.RESULT,
    MessageKind.REQUEST: PieceKind.REQUEST,
    MessageKind.NOTE: PieceKind.ASIDE,
}


def answer_digest(message: Message) -> str:
    """The same however a client spells the reply."""
    calls = json.dumps([call["function"] for call in message.get("tool_calls", ())])
    return digest(message["content"].strip(), json.loads(calls, parse_float=_as_javascript))


def _as_javascript(number: str) -> float:
    """It has one kind of number, so it sends 1.0 back as 1."""
    return int(value) if (value := float(number)).is_integer() else value


class Grower:
    """For one request."""

    def __init__(
        self,
        sent: SentHistory,
        policy: Policy,
        render: Render,
        vocabulary: Vocabulary,
        traits: Traits,
        cleared: Set[int] = frozenset(),
        last_words: str | None = None,
    ) -> None:
        """`cleared` are the messages that the client has asked to drop. `last_words` are the `Conversation`'s."""
        self._last_words = last_words
        self.happenings = Happenings()
        self._sent, self._policy, self._vocabulary, self._traits = sent, policy, vocabulary, traits
        self._settings = settings_of(policy)
        self._names: dict[int, frozenset[str]] = {}
        opening = [sent[index] for index in range(sent.round_stop(0))]
        system = [message for message in opening[:1] if message["role"] == "system"]
        self._first_lead = Lead(render, None)
        self._leads = [Lead(render, system, after_result=after_result) for after_result in (False, True)]
        self.head = Lead(render, [message for message in opening if message["role"] == "system"]).tokens
        self.window = min(self._settings.window or traits.room_tokens, traits.room_tokens)
        reserve = self._settings.reserve_in(self.window)
        if len(self.head) >= traits.room_tokens:
            raise TooLongError("window", traits.room_tokens, len(self.head), 0)
        if len(self.head) + _LEAST_ROOM_TOKENS >= self.window:
            self.window = traits.room_tokens
        self.budget = self.window - min(reserve, (self.window - len(self.head)) // 2)
        self._teller = Teller(sent, self.window, cleared)

    @property
    def opening(self) -> str:
        lead = self._leads[self._sent[len(self._sent) - 1]["role"] == "tool"]
        return str(lead.render(lead.messages).opening)

    def grow(self, lineage: Lineage, *, is_retraced: bool) -> None:
        """Each round as if it had been a request of its own or, unless `is_retraced`, only to arrive at a view."""
        sent, first = self._sent, len(lineage.roles)
        is_written = (lambda index: True) if is_retraced else self._worth_writing(first).__contains__
        while first < len(sent):
            stop = sent.round_stop(first)
            lineage.roles += "".join(sent[index]["role"][0] for index in range(first, stop))
            if indices := list(filter(is_written, range(first, stop))):
                self.happenings = Happenings()
                self._add_round(lineage, first, indices, is_request=is_retraced or stop == len(sent))
            first = stop
        lineage.meanings += map(sent.meaning, range(len(lineage.meanings), len(sent)))
        lineage.spellings = sent.spellings

    def _worth_writing(self, first: int) -> set[int]:
        """Of a very long history: the opening, the end, and of the rest what goes last. No token has 64 letters."""
        sent, stops = self._sent, [len(self._sent)]
        stops += [index for index in range(len(sent) - 1, first, -1) if sent.is_reply(index)]
        chosen, letters, dear_letters = set(range(sent.round_stop(0))), 0, 0
        for stop, start in zip(stops, [*stops[1:], first], strict=True):
            sizes = {n: 256 + min(len(text_of(sent[n])), 64 * self.window) for n in range(start, stop)}
            if letters < 64 * self.window:
                chosen.update(sizes)
                letters += sum(sizes.values())
            elif dear_letters < 16 * self.window:
                dear = [n for n, kind in self._kinds(start, stop).items() if kind >= PieceKind.REQUEST]
                chosen.update(dear)
                dear_letters += sum(sizes[n] for n in dear)
        return chosen

    def _kinds(self, first: int, stop: int) -> dict[int, PieceKind]:
        messages = [self._sent[index] for index in range(first, stop)]
        if not first:
            return {
                n: PieceKind.FIXED if each["role"] == "system" else PieceKind.KEPT for n, each in enumerate(messages)
            }
        kinds, policy = {}, self._policy
        if messages[1:] and RESULT_IN_TEXT.match(messages[1]["content"]) and first < self._first_tool_result:
            policy = with_user_results(policy, SMOLAGENTS_REQUEST)
        for index, message, seen in zip(range(first, stop), messages, read_kinds(policy, messages), strict=True):
            is_reminder = seen.kind is MessageKind.REQUEST and not REMINDER.sub("", message["content"]).strip()
            kinds[index] = PieceKind.KEPT if seen.pinned else PieceKind.ASIDE if is_reminder else _KINDS[seen.kind]
        return kinds

    @cached_property
    def _first_tool_result(self) -> int:
        """From there on, what only looks like a result is a person's."""
        return next((n for n, each in enumerate(self._sent.messages) if each["role"] == "tool"), len(self._sent))

    def _add_round(self, lineage: Lineage, first: int, indices: list[int], *, is_request: bool) -> None:
        """Room is made only where a request ends."""
        kinds, draft = self._kinds(first, len(lineage.roles)), self._draft(lineage, first, indices)
        lineage.fixed_tokens = lineage.fixed_tokens or len(self.head)
        in_cache = lineage.cached_tokens
        was_hiding, note = in_cache > lineage.active_tokens or any(draft.unseen), None
        if not first:
            draft = self._opening_within_window(draft)
        elif not is_request:
            draft = draft.within(self.budget - lineage.fixed_tokens)
        else:
            room_tokens, before = self._room(lineage, kinds.values()), {piece.message for piece in lineage.view}
            draft = draft.within(room_tokens)
            self._apply_keep(lineage, list(kinds.values()).count(PieceKind.RESULT))
            self._make_room(lineage, draft.size, indices)
            latest = sorted(before - {piece.message for piece in lineage.view})
            draft, note = self._teller.tell(lineage, draft, kinds, latest, room_tokens, self.happenings)
            self._make_room(lineage, draft.size, indices)
        left_out = [n for n in indices if n not in draft.messages or (n == first and draft.reply == [])]
        self.happenings.cut = sorted({*draft.shown_letters, *left_out})

        base = len(lineage.tokens)
        notes = [note._replace(start=base + note.start, stop=base + note.stop)] if note else []
        lineage.append(draft.tokens, [*self._pieces(lineage, draft, kinds), *notes])
        if draft.reply == []:
            lineage.hide([(lineage.opening_start, base)])
        elif any(draft.unseen):
            lineage.disown([(base + draft.unseen[0], base + draft.unseen[1])])
        lineage.opening_start = base + max(draft.ends.values())
        lineage.operate(base + max(self._tokens_before_operation(draft, in_cache, was_hiding), 0))

    def _tokens_before_operation(self, draft: Draft, in_cache: int, was_hiding: bool) -> int:
        """Of the round. A reply that was generated here has entries as far as the engine's room."""
        traits, ends = self._traits, draft.ends.values()
        reply_tokens = min(min(ends), traits.room_tokens - in_cache - 1)
        if traits.operations == "copied":
            # As early as can be: less is copied, and what is new is computed in one go, among fewer entries. Servers
            # that share a cache must agree, and only one of them has heard the reply.
            return reply_tokens if draft.is_generated or traits.is_shared else 0
        # As late as the window allows, so that an edit of the new messages leaves the cache before it as it is. What
        # the client has taken back goes first.
        return reply_tokens if was_hiding else max(reply_tokens, min(max(ends), self.window - in_cache - 1))

    def _draft(self, lineage: Lineage, first: int, indices: list[int]) -> Draft:
        sent = self._sent
        lead = self._leads[sent[first - 1]["role"] == "tool"] if first else self._first_lead
        draft = Draft(lead, {index: sent[index] for index in (first, *indices)})
        if first not in indices:
            return draft.without_reply()
        reasoning = sent[first].get("reasoning_content", "").strip()
        for given in reversed(lineage.replies):
            if given.start == len(lineage.tokens) and given.answer == answer_digest(sent[first]):
                if given.reasoning == digest(reasoning):
                    return draft.as_generated(given.tokens, (0, 0), self._vocabulary)
                # Elsewhere an operation on every turn costs more than computing the answer again.
                if not reasoning and self._traits.operations == "free":
                    return draft.as_generated(given.tokens, given.reasoning_span, self._vocabulary)
        return draft

    def _opening_within_window(self, draft: Draft) -> Draft:
        """Nothing is lost by refusing a first question, and its user should know if it cannot be read whole."""
        last = len(self._sent) - 1
        if last in draft.messages:
            alone = {n: each for n, each in draft.messages.items() if each["role"] == "system" or n == last}
            if self._last_words is not None:
                alone[last] = alone[last] | {"content": self._last_words}
            if (tokens := replace(draft, messages=alone).size) >= self.window:
                raise TooLongError("window", self.window, tokens, 0)
        return draft if draft.size < self.window else draft.within(self.budget)

    def _pieces(self, lineage: Lineage, draft: Draft, kinds: dict[int, PieceKind]) -> Iterator[Piece]:
        base, start = len(lineage.tokens), lineage.opening_start
        for place, end in draft.ends.items():
            index, stop = int(place), base + end
            if place == index:
                piece = Piece(kinds[index], index, start, stop, shown_letters=draft.shown_letters.get(index, 0))
                if index and self._sent.is_reply(index):
                    piece = piece._replace(text_start=base)
                elif not index and piece.kind is not PieceKind.FIXED:  # the tools are its tokens too
                    text = draft.span(0, 0, len(draft.messages[0]["content"]), touching=True)
                    piece = (
                        piece._replace(start=text[0], stop=text[1]) if text else piece._replace(kind=PieceKind.FIXED)
                    )
                yield piece._replace(reminders=tuple(self._reminders(draft, index, base, piece)))
            start = stop

    def _reminders(self, draft: Draft, index: int, base: int, piece: Piece) -> Iterator[Reminder]:
        message = self._sent[index]
        if message["role"] not in ("user", "system") or piece.shown_letters or piece.kind is PieceKind.FIXED:
            return
        for found in list(REMINDER.finditer(message["content"]))[-2:]:
            if not (rest := without(message, *found.span())):
                yield Reminder(digest(found[0]), rest, piece.start, piece.stop)
            elif span := draft.span(index, *found.span()):
                yield Reminder(digest(found[0]), rest, base + span[0], base + span[1])

    def _room(self, lineage: Lineage, kinds: Collection[PieceKind]) -> int:
        """For one round. It may push out everything but users' words; those it may only if it is such words itself."""
        free_tokens = self.budget - lineage.fixed_tokens
        if PieceKind.RESULT not in kinds and PieceKind.KEPT not in kinds:
            return free_tokens
        kept = sum(lineage.size(piece) for piece in lineage.view if piece.kind is PieceKind.KEPT)
        said = [lineage.size(piece) for piece in lineage.view if piece.kind is PieceKind.REQUEST]
        dear_tokens = kept + sum(said[-1:]) + min(sum(said[:-1]), free_tokens // 2)
        first_reply = lineage.roles.find("a", 1)
        opening = (each for each in lineage.view if each.kind is PieceKind.KEPT and each.message < first_reply)
        task_tokens = said[-1] if said else sum(map(lineage.size, opening))
        least_tokens = max(min(free_tokens // 8, free_tokens - task_tokens), _LEAST_RESULT_TOKENS)
        return max(free_tokens - dear_tokens, min(free_tokens, least_tokens))

    def _apply_keep(self, lineage: Lineage, coming: int) -> None:
        if self._settings.keep is not None:
            results = [piece for piece in lineage.view if piece.kind is PieceKind.RESULT]
            lineage.hide(
                (each.start, each.stop) for each in results[: max(0, len(results) + coming - self._settings.keep)]
            )

    def _make_room(self, lineage: Lineage, tokens: int, coming: list[int]) -> None:
        if lineage.active_tokens + tokens <= self.budget:
            return
        free_tokens = self.budget - lineage.fixed_tokens
        goal_tokens = lineage.fixed_tokens + int(free_tokens * _LEFT_FULL[self._traits.operations])
        lineage.hide((each.start, each.stop) for each in [piece for piece in lineage.view if piece.is_ours][:-1])
        going, needed_tokens = [], lineage.active_tokens + tokens
        for group in victims(lineage, self._names_of, coming, free_tokens):
            if needed_tokens <= (self.budget if group[0].kind >= PieceKind.REQUEST else goal_tokens):
                break
            going += group
            needed_tokens -= sum(map(lineage.size, group))
        lineage.hide((piece.start, piece.stop) for piece in going)
        if lineage.active_tokens + tokens > self.budget:
            lineage.hide((piece.start, piece.stop) for piece in lineage.view if piece.is_ours)

    def _names_of(self, index: int) -> frozenset[str]:
        if index not in self._names:
            self._names[index] = names_in(shorten(text_of(self._sent[index]), 4 * self.window))
        return self._names[index]
