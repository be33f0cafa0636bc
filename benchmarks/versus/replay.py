"""A recorded run through HTTP, keeping the results of the last few tool turns. The sides take each turn in turn."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

from akv.agent.language import load_policy, schedule
from akv.lab.policies import trim_text
from akv.lab.traces import read_run
from versus.servers import Akv, Messages, Peer, Timing
from versus.setup import SETTINGS, Setup
from versus.table import Row

_KEEP = 8
_DROP, _TRIM = "AKV, dropping", "AKV, trimming"
_REUSE = ("--cache-reuse", "16")  # the shortest run of tokens that it will look for and move


def whole_run(setup: Setup) -> Iterator[Row]:
    messages = read_run(setup.arguments.trace, setup.arguments.run).messages
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    replies = replies[: setup.scaled(len(replies))]
    lengths = [setup.renderer.count_reply(messages[index]) for index in replies]
    policy, window = f"rolling:keep={setup.scaled(_KEEP)}", setup.config.max_position_embeddings
    history_tokens = len(setup.renderer.render(messages[: replies[-1]], stable=True).tokens)

    with ExitStack() as stack:
        akv = stack.enter_context(setup.akv(cache_tokens=4 * window))
        sides: dict[str, Callable[[Messages, int], Timing]] = {
            _DROP: partial(akv.ask, cache_policy=policy, cache_salt="drop"),
            _TRIM: partial(_trimmed, akv, policy),
        }
        for setting in _settings(setup, history_tokens, sum(lengths)):
            for way, flags in (("--cache-reuse", _REUSE), ("trimming", ())):
                peer = stack.enter_context(setup.peer(setting, *flags, context_tokens=window))
                sides[f"llama.cpp, {setting}, {way}"] = partial(_active_tokens_only, peer, policy)
        turns: dict[str, list[Timing]] = {name: [] for name in sides}
        peers = list(sides)[2:]

        def total_s(name: str) -> float:
            return sum(turn.whole_s for turn in turns[name])

        for index, length in zip(replies, lengths, strict=True):
            for name in (_DROP, _TRIM, *peers):
                turns[name].append(sides[name](messages[:index], length))
            # What is this far behind computes more at every turn, and would take as long as all the rest.
            peers = [name for name in peers if total_s(name) < 1.25 * min(map(total_s, peers)) + 5]

    best = min(peers, key=total_s)
    work = f"replay of {len(replies)} turns, to {history_tokens:,} tokens"
    details = {"policy": policy, "turns": {name: list(map(asdict, timings)) for name, timings in turns.items()}}
    yield Row(work, "s", total_s(_DROP), total_s(best), best, target=1.7, details=details)
    yield Row(work, "s", total_s(_DROP), total_s(_TRIM), _TRIM)
    for title, unit, field in (
        ("time to first token", "s", "first_token_s"),
        ("computed", "tokens", "computed_tokens"),
    ):
        for other in (best, _TRIM):
            ours, theirs = (sum(getattr(turn, field) for turn in turns[name]) for name in (_DROP, other))
            yield Row(f"replay: {title}", unit, ours, theirs, other)


def _settings(setup: Setup, prompt_tokens: int, output_tokens: int) -> list[str]:
    """The one that the deep rows say is the fastest for this mix of work; or all, if those have not been run."""
    speeds = setup.earlier_peer_speeds | setup.peer_speeds
    prefill, decode = speeds.get("deep prefill", {}), speeds.get("deep decode", {})
    seconds = {name: prompt_tokens / prefill[name] + output_tokens / decode[name] for name in prefill if name in decode}
    return [min(seconds, key=seconds.get)] if seconds else list(SETTINGS)


def _dropped(policy: str, messages: Messages) -> set[int]:
    return {index for operation in schedule(load_policy(policy), messages) for index in operation.drop_message_ids}


def _trimmed(akv: Akv, policy: str, messages: Messages, output_tokens: int) -> Timing:
    return akv.ask(trim_text(messages, _dropped(policy, messages)), output_tokens, cache_salt="trim")


def _active_tokens_only(peer: Peer, policy: str, messages: Messages, output_tokens: int) -> Timing:
    """Whole messages are cut out of the tokens. `--cache-reuse` needs that: it stops at the first token that is new."""
    prompt, dropped = peer.renderer.render(messages, stable=True), _dropped(policy, messages)
    spans = enumerate(zip([0, *prompt.message_ends], [*prompt.message_ends, len(prompt.tokens)], strict=True))
    kept = [token for index, (start, stop) in spans if index not in dropped for token in prompt.tokens[start:stop]]
    return peer.complete(kept, output_tokens)
