"""Tells the model what it cannot see, and repeats what is asked about.

Both go beside the newest message, the only place where a model was seen to heed them. A recall is used more before a
question than after it, and a note is heeded more after it.
"""

from collections.abc import Set

from akv.planning.auto.drafting import Draft
from akv.planning.auto.lineage import Lineage, Piece, PieceKind
from akv.planning.auto.matching import SentHistory
from akv.planning.auto.recall import Archive, Passage
from akv.planning.plan import Happenings

_TOKENS_BETWEEN_NOTES = 1000  # unless a user asks something
_LEAST_RECALL_TOKENS = 256  # that a small window still allows; a large one allows an eighth


class Teller:
    def __init__(self, sent: SentHistory, window: int, cleared: Set[int]) -> None:
        self._archive, self._window, self._cleared = Archive(sent), window, cleared

    def tell(
        self,
        lineage: Lineage,
        draft: Draft,
        kinds: dict[int, PieceKind],
        latest: list[int],
        room_tokens: int,
        happenings: Happenings,
    ) -> tuple[Draft, Piece | None]:
        """The round with what is due, and where that lies in it. The messages `latest` have just left the view."""
        view = {piece.message: piece for piece in lineage.view if not piece.is_ours}
        first, archive = min(kinds), self._archive
        gone_count = first - len(view) - sum(index < first and index not in view for index in self._cleared)
        if not gone_count and not any(piece.shown_letters for piece in view.values()):
            return draft, None
        asking = [n for n, kind in kinds.items() if kind is PieceKind.REQUEST and n in draft.messages]
        question = "\n".join(draft.messages[index]["content"] for index in asking)
        results = [index for index, message in draft.messages.items() if message["role"] == "tool"]
        most_tokens = room_tokens - draft.size
        if passages := [each for index in kinds for each in archive.pointed_at(index, view)]:
            happenings.recall_reason = "repeated_call"
        elif question:
            if (found := archive.asked_about(question, first, view)) == []:
                return draft, None  # with a note, a model says that it cannot see what it can
            passages = found or []
            most_tokens = min(most_tokens, max(self._window // 8, _LEAST_RECALL_TOKENS))
        while passages:
            text = archive.quote(passages, is_asked=happenings.recall_reason == "question")
            noted, piece = _with_note(draft, text, PieceKind.RECALL, results)
            if (tokens := noted.size - draft.size) <= most_tokens:
                happenings.recalled = sorted({each.message for each in passages})
                return noted, piece
            passages = _fewer(passages, most_tokens / tokens)
        last_note = max((piece.stop for piece in lineage.view if piece.is_ours), default=None)
        is_due = last_note is None or (latest and len(lineage.tokens) - last_note >= _TOKENS_BETWEEN_NOTES)
        if gone_count and (is_due or "?" in question or "\uff1f" in question):
            in_text = [n for n in draft.messages if kinds.get(int(n)) is PieceKind.RESULT]
            hosts = [] if max(draft.messages) in asking else results or in_text
            named = latest if results else []  # only a tool's text may quote
            noted, piece = _with_note(draft, archive.note(gone_count, named if hosts else None), PieceKind.NOTE, hosts)
            if noted.size <= room_tokens:
                return noted, piece
        return draft, None


def _with_note(draft: Draft, text: str, kind: PieceKind, results: list[float]) -> tuple[Draft, Piece]:
    """What quotes anything is written as a tool's text, so that nothing gains a user's authority by being recalled."""
    host = results[-1] if results else max(draft.messages)
    message = draft.messages[host]
    if not results and (kind is PieceKind.RECALL or message["role"] != "user"):
        first = min(draft.messages)
        draft = draft.with_text(first + 0.5, {"role": "tool", "content": text, "name": "recall"})
        return draft, Piece(kind, int(host), draft.ends[first], draft.ends[first + 0.5])
    own = message["content"]
    is_first = results and kind is PieceKind.NOTE  # a small model repeats a note that ends a result, and stops
    content, start = (f"{text}\n\n{own}", 0) if is_first else (f"{own}\n\n{text}", len(own))
    draft = draft.with_text(host, message | {"content": content})
    before = max(end for index, end in draft.ends.items() if index < host)
    span = draft.span(host, start, start + len(text) + 2)
    return draft, Piece(kind, int(host), *(span or (before, draft.ends[host])))


def _fewer(passages: list[Passage], share: float) -> list[Passage]:
    """The newest are kept, or else the heart of one."""
    if len(passages) > 1:
        return passages[1:]
    index, start, stop, hit = passages[0]
    letters = int(0.9 * share * (stop - start))
    start = max(start, min(hit - letters // 3, stop - letters))
    return [Passage(index, start, start + letters, hit)] if letters >= 80 else []
