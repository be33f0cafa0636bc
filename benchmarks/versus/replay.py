"""A recorded run through HTTP, under a policy. The sides take each turn in turn.

Replies have their recorded lengths and not their text, so neither side drafts. Only the side that is named for drafting
does, and it is made to say the recorded text, after one wrong token so that it too computes that again as a prompt.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from akv.agent.language import load_policy
from akv.lab.policies import trim_text
from akv.lab.traces import read_run
from akv.planning import Conversation, Plan, Planner, visible
from akv.system.contract import Traits
from versus import reciting
from versus.rates import Depth
from versus.servers import Akv, Messages, Peer, Timing
from versus.setup import SETTINGS, Setup
from versus.table import Row

_DROP, _TRIM, _DRAFT = "AKV, dropping", "AKV, trimming", "AKV, dropping and drafting"
_REUSE = ("--cache-reuse", "16")  # the shortest run of tokens that it will look for and move
_VARIATIONS = ("--ubatch-size 128", "--ubatch-size 2048", "--cache-type-k bf16 --cache-type-v bf16")
_CLOSE = 1.1  # a second setting that is this near the best is replayed too


def whole_run(setup: Setup) -> Iterator[Row]:
    messages = read_run(setup.arguments.trace, setup.arguments.run).messages
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    replies = replies[: setup.scaled(len(replies))]
    lengths = [setup.renderer.count_reply(messages[index]) for index in replies]
    policy, window = setup.arguments.policy, setup.config.max_position_embeddings
    history_tokens = len(setup.renderer.render(messages[: replies[-1]], stable=True).tokens)
    planner = Planner(setup.renderer, Traits("", window, 4 * window))
    plans = {stop: planner.plan(Conversation(messages[:stop], policy=load_policy(policy))) for stop in replies}
    mean_depth = sum(plan.active_tokens for plan in plans.values()) // len(plans)
    settings = _best_settings(setup, mean_depth, history_tokens, sum(lengths))

    with ExitStack() as stack:
        akv = stack.enter_context(setup.akv(cache_tokens=4 * window))
        sides: dict[str, Callable[[Messages, int], Timing]] = {
            _DROP: partial(akv.ask, cache_policy=policy, cache_salt="drop")
        }
        trims = "trimming" in setup.arguments.also
        if trims and policy != "auto":  # which also writes notes, so that its view is no list of the client's messages
            sides[_TRIM] = partial(_trimmed, akv, plans)
        if "drafting" in setup.arguments.also:
            drafting = stack.enter_context(_reciting(setup, messages, dict(zip(replies, lengths, strict=True))))
            sides[_DRAFT] = lambda asked, length: drafting.ask(asked, length, cache_policy=policy, seed=len(asked))
        ours = list(sides)
        for rank, setting in enumerate(settings):
            for way, flags in (("--cache-reuse", _REUSE), ("trimming", ()))[: 2 if trims and not rank else 1]:
                peer = stack.enter_context(setup.peer(setting, *flags, context_tokens=window))
                sides[f"llama.cpp, {setting}, {way}"] = partial(_active_tokens_only, peer, plans)
        turns: dict[str, list[Timing]] = {name: [] for name in sides}
        peers = list(sides)[len(ours) :]

        def total_s(name: str) -> float:
            return sum(turn.whole_s for turn in turns[name])

        for index, length in zip(replies, lengths, strict=True):
            for name in (*ours, *peers):
                turns[name].append(sides[name](messages[:index], length))
            # What is this far behind computes more at every turn, and would take as long as all the rest.
            peers = [name for name in peers if total_s(name) < 1.25 * min(map(total_s, peers)) + 5]

    best = min(peers, key=total_s)
    work = f"replay of {len(replies)} turns, to {history_tokens:,} tokens"
    details = {"policy": policy, "turns": {name: list(map(asdict, timings)) for name, timings in turns.items()}}
    yield Row(work, "s", total_s(_DROP), total_s(best), best, target=3, details=details)
    if _DRAFT in ours:
        ours.remove(_DRAFT)
        yield Row(f"{work}, drafting", "s", total_s(_DRAFT), total_s(best), best, target=4)
    yield from (Row(work, "s", total_s(_DROP), total_s(other), other) for other in ours[1:])
    for title, unit, field in (
        ("time to first token", "s", "first_token_s"),
        ("computed", "tokens", "computed_tokens"),
    ):
        for other in (best, *ours[1:]):
            figures = (sum(getattr(turn, field) for turn in turns[name]) for name in (_DROP, other))
            yield Row(f"replay: {title}", unit, *figures, other)


@contextmanager
def _reciting(setup: Setup, messages: Messages, lengths: dict[int, int]) -> Iterator[Akv]:
    """A server that drafts, and says the message whose index is the request's seed."""
    (wrong,) = setup.renderer.vocabulary.encode("#").ids
    replies = {
        index: [wrong, *reciting.reply_tokens(setup.renderer, messages[index]), *[wrong] * length][:length]
        for index, length in lengths.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "replies.json")).write_text(json.dumps(list(map(replies.get, range(len(messages))))))
        program = ["-P", reciting.__file__, str(file)]
        with setup.akv(cache_tokens=4 * setup.config.max_position_embeddings, drafts=True, program=program) as akv:
            yield akv


def _best_settings(setup: Setup, depth_tokens: int, prompt_tokens: int, output_tokens: int) -> list[str]:
    """By the peer's speed on this mix of work at the run's mean depth: each setting, then variations of the best."""
    depth = Depth(setup, setup.words(depth_tokens))

    def speed(setting: str) -> float:
        with setup.peer(setting, context_tokens=setup.config.max_position_embeddings) as peer:
            depth.fill(peer)
            seconds = prompt_tokens / depth.prefill(peer) + output_tokens / depth.decode(peer)
        return (prompt_tokens + output_tokens) / seconds

    if not (speeds := setup.earlier_peer_speeds.get("replay")):
        speeds = {setting: speed(setting) for setting in SETTINGS}
        best = max(speeds, key=speeds.get)
        speeds |= {f"{best} + {flags}": speed(f"{best} + {flags}") for flags in _VARIATIONS}
    setup.peer_speeds["replay"] = speeds
    best, *others = sorted(speeds, key=speeds.get, reverse=True)
    unlike = [each for each in others if each.split(" + ")[0] != best.split(" + ")[0]]
    return [best, *(each for each in unlike[:1] if speeds[each] * _CLOSE > speeds[best])]


def _trimmed(akv: Akv, plans: dict[int, Plan], messages: Messages, output_tokens: int) -> Timing:
    dropped = {index for operation in plans[len(messages)].decisions for index in operation.drop_message_ids}
    return akv.ask(trim_text(messages, dropped), output_tokens, cache_salt="trim")


def _active_tokens_only(peer: Peer, plans: dict[int, Plan], messages: Messages, output_tokens: int) -> Timing:
    """Drops are cut out of the tokens. `--cache-reuse` needs that: it stops at the first token that is new."""
    plan = plans[len(messages)]
    return peer.complete(np.asarray(plan.tokens)[visible(len(plan.tokens), plan.operations)].tolist(), output_tokens)
