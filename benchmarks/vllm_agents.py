"""Many agents at once on vLLM's CPU backend, through AKV and plain: inside the window, and then past it.

Each agent sends its next turn as soon as it has a reply. Past the window, each turn loses its oldest exchange: AKV
drops it and repositions, and plain vLLM is sent the trimmed text. The servers take turns, a few turns at a time.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import machine
from versus import on_vllm
from versus.servers import Akv, PlainVllm, Timing

WINDOW = 2304  # an agent starts to forget at about 2,000 tokens, to leave room for its next turn
SYSTEM_WORDS, EXCHANGE_WORDS, REPLY_TOKENS = 250, (60, 120), (16, 32)  # each of these words is one token
EARLIER_EXCHANGES, TURNS_AT_A_TIME = 6, 3
WORDS = "the order was sent to a red house near river and we found two small boxes of old books in it today"


class Agent:
    def __init__(self, server: Akv | PlainVllm, number: int) -> None:
        self._server, self._random = server, random.Random(number)
        self._messages = [{"role": "system", "content": _words(random.Random("system"), SYSTEM_WORDS)}]
        self._drops: dict[int, list[int]] = {}
        for _ in range(EARLIER_EXCHANGES):
            self._add_input()
            self._messages.append({"role": "assistant", "content": _words(self._random, REPLY_TOKENS[1])})

    def turn(self, forgets: bool) -> Timing:
        if forgets:
            oldest = 1 + 2 * len(self._drops)
            self._drops[len(self._messages) - 1] = [oldest, oldest + 1]
        self._add_input()
        messages, tokens = self._messages, self._random.randint(*REPLY_TOKENS)
        if isinstance(self._server, PlainVllm):
            timing = self._server.ask([messages[0], *messages[1 + 2 * len(self._drops) :]], tokens)
        else:
            timing = self._server.ask(messages, tokens, drop_message=self._drops, reposition=list(self._drops))
        messages.append({"role": "assistant", "content": timing.text})
        return timing

    def _add_input(self) -> None:
        self._messages.append({"role": "user", "content": _words(self._random, self._random.randint(*EXCHANGE_WORDS))})


def _words(source: random.Random, count: int) -> str:
    return " ".join(source.choices(WORDS.split(), k=count))


def play(agents: Sequence[Agent], turns: int, forgets: bool = False) -> list[Timing]:
    with ThreadPoolExecutor(len(agents)) as pool:
        return [each for part in pool.map(lambda a: [a.turn(forgets) for _ in range(turns)], agents) for each in part]


def report(title: str, akv: Sequence[Timing], plain: Sequence[Timing]) -> None:
    print(f"\n| {title}, mean of {len(akv)} turns | AKV | plain vLLM | AKV / plain |\n|---|---|---|---|")
    for name, field, spelling in (
        ("prompt tokens computed", "computed_tokens", "{:.0f}"),
        ("time to first token", "first_token_s", "{:.2f} s"),
        ("the whole turn", "whole_s", "{:.2f} s"),
    ):
        ours, theirs = (statistics.mean(getattr(turn, field) for turn in side) for side in (akv, plain))
        print(f"| {name} | {spelling.format(ours)} | {spelling.format(theirs)} | {ours / theirs:.2f} |", flush=True)


def compare(akv: Akv, plain: PlainVllm, count: int, turns_past: int) -> None:
    sides = [[Agent(server, number) for number in range(count)] for server in (akv, plain)]
    for agents in sides:
        play(agents, 1)
    print("The caches are warm.", file=sys.stderr, flush=True)
    inside: list[list[Timing]] = [[], []]
    for side in 0, 1, 1, 0:
        inside[side] += play(sides[side], TURNS_AT_A_TIME)
    report("no operation due", *inside)
    if turns_past:
        report("past the window", *(play(agents, turns_past, forgets=True) for agents in sides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--agents", type=int, default=16, help="at once")
    parser.add_argument("--turns-past", type=int, default=2, help="of each agent, past the window")
    on_vllm.add_arguments(parser)
    arguments, flag = parser.parse_args(), f"--max-model-len={WINDOW}"
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        (akv, line), plain = pool.map(
            stack.enter_context, [on_vllm.akv(arguments, flag), on_vllm.plain(arguments, flag)]
        )
        print(f"{machine.describe()}; {arguments.threads} threads; {arguments.agents} agents\n{line}")
        compare(akv, plain, arguments.agents, arguments.turns_past)


if __name__ == "__main__":
    main()
