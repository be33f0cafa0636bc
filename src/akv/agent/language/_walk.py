"""One pass over a history, asking a policy for its decision at each boundary."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from akv.agent._context import ChatMessageTokenLayout
from akv.agent._history import CacheOperation, CacheOperationHistory
from akv.agent.language._fitting import Auto, Budget
from akv.agent.language._ledger import Ledger
from akv.agent.language._reading import Entry, Kind, read_entries
from akv.agent.language._rolling import Rolling
from akv.agent.language._settings import PolicyError, Settings, reserve_in


def check_needs(settings: Settings, *, has_counter: bool, window: int | None = None) -> None:
    needs = []
    if settings.name == "auto" and settings.window is None and window is None:
        needs.append("the model's window (add window=N)")
    if settings.counts_tokens and not has_counter:
        needs.append("a way to count tokens (add tokenizer=MODEL with load_policy, or pass counter=)")
    if needs:
        raise PolicyError(
            f"on the client, {settings.name} needs {' and '.join(needs)}. "
            "Or send the policy as the request's cache_policy, and the server uses its own"
        )


def walk(
    settings: Settings,
    messages: Sequence[Mapping[str, Any]],
    past: CacheOperationHistory,
    layout: Callable[[], ChatMessageTokenLayout] | None,
    window: int | None = None,
    room_for_replies: bool = False,
) -> tuple[CacheOperation, ...]:
    """The operations of `past`, which stand whoever decided them, and then the policy's own."""
    check_needs(settings, has_counter=layout is not None, window=window)
    if settings.name == "full" or not messages:
        return past.operations
    ledger = _ledger(layout()) if layout and settings.counts_tokens else Ledger([0] * len(messages), 0)
    entries = list(read_entries(messages, settings))
    rule = _rule(settings, ledger, entries, window)
    recorded = {operation.message_id: operation for operation in past.operations}
    for entry in entries:
        message_id, tokens = entry.message_id, ledger.message_tokens[entry.message_id]
        if entry.kind is Kind.REPLY:
            if message_id > past.message_count:  # a request was made here, before the reply was known
                rule.before_reply()
            rule.see(entry)
            if room_for_replies and isinstance(rule, Auto):
                rule.admit_reply(tokens)
        else:
            rule.see(entry)
            if message_id >= past.message_count:
                rule.before_input(tokens)
        ledger.add_message()
        if operation := recorded.get(message_id):
            ledger.drop(operation.drop_message_ids)
            if operation.reposition:
                ledger.reposition()
    rule.before_reply()
    ledger.close_boundary()
    return tuple(ledger.operations)


def _ledger(layout: ChatMessageTokenLayout) -> Ledger:
    counts = layout.message_token_counts or [end - start for start, end in pairwise((0, *layout.message_ends))]
    return Ledger(counts, layout.generation_tokens)


def _rule(
    settings: Settings, ledger: Ledger, entries: Sequence[Entry], server_window: int | None
) -> Rolling | Budget | Auto:
    if settings.name == "rolling":
        return Rolling(settings, ledger)
    if settings.name == "budget":
        return Budget(ledger, settings.tokens)
    window = min(size for size in (settings.window, server_window) if size is not None)
    return Auto(ledger, entries, window, reserve_in(settings, window), settings.keep)
