"""Prefill and decode for one client, at the start of a conversation and deep in one."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from versus.limits import Limits
from versus.race import race
from versus.servers import Akv, Messages, Peer
from versus.setup import SETTINGS, Setup
from versus.table import Row

PREFILL_TOKENS, DECODE_TOKENS, DEEP_TOKENS = 512, 64, 4096
_TARGETS = {"shallow prefill": 1.2, "shallow decode": 1, "deep prefill": 2, "deep decode": 1.8}


@dataclass(frozen=True, slots=True)
class Depth:
    """A system message that stays in the cache. Each measurement follows it with a new user message."""

    setup: Setup
    system: str = "Go on."

    def messages(self, new_tokens: int) -> Messages:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.setup.words(new_tokens)}]

    def fill(self, server: Akv | Peer) -> None:
        server.ask(self.messages(16), 4)

    def prefill(self, server: Akv | Peer) -> float:
        timing = server.ask(self.messages(self.setup.scaled(PREFILL_TOKENS) - 6), 1)  # 6 are the template's
        return timing.computed_tokens / timing.first_token_s

    def decode(self, server: Akv | Peer) -> float:
        timing = server.ask(self.messages(2), self.setup.scaled(DECODE_TOKENS) + 1)
        return (timing.output_tokens - 1) / (timing.whole_s - timing.first_token_s)


def prefill_and_decode(setup: Setup) -> Iterator[Row]:
    prefill_tokens, decode_tokens, deep_tokens = map(setup.scaled, (PREFILL_TOKENS, DECODE_TOKENS, DEEP_TOKENS))
    with ExitStack() as stack:
        ours = stack.enter_context(setup.akv())
        peers = {
            setting: stack.enter_context(setup.peer(setting, context_tokens=deep_tokens + prefill_tokens + 256))
            for setting in sorted({setting for work in _TARGETS for setting in setup.settings_for(work)})
        }
        for label, tokens, depth in (
            ("shallow", 0, Depth(setup)),
            ("deep", deep_tokens, Depth(setup, setup.words(deep_tokens))),
        ):
            settings = {kind: _worth_trying(setup, label, kind) for kind in ("prefill", "decode")}
            for server in (ours, *(peers[name] for name in {*settings["prefill"], *settings["decode"]})):
                depth.fill(server)
            for kind, title, speed, limit in (
                ("prefill", f"prefill {prefill_tokens}", depth.prefill, Limits.prefill),
                ("decode", "decode", depth.decode, Limits.decode),
            ):
                work = f"{label} {kind}"
                result = race(setup, work, speed, {"AKV": ours}, {name: peers[name] for name in settings[kind]})
                mean_depth = tokens + (prefill_tokens if kind == "prefill" else decode_tokens) / 2
                title += f" at depth {tokens:,}"
                peaks = Limits.measure(setup.threads)  # beside each row, since a shared host's speed wanders
                yield result.row(title, "AKV", target=_TARGETS[work], limit=limit(peaks, setup.config, mean_depth))


def _worth_trying(setup: Setup, label: str, kind: str) -> list[str]:
    """Depth changes the cost of attention alone, so the deep rows need only the weights that won a shallow one."""
    settings = setup.settings_for(f"{label} {kind}")
    if label == "shallow" or len(settings) == 1:
        return settings
    shallow = setup.peer_speeds["shallow prefill"], setup.peer_speeds["shallow decode"]
    weights = {SETTINGS[max(speeds, key=speeds.get)][0] for speeds in shallow}
    return [setting for setting in settings if SETTINGS[setting][0] in weights]
