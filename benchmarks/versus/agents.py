"""A server that is not alone: several agents at once, and an agent's tool on one of the cores."""

import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

from versus.race import race
from versus.rates import Depth
from versus.servers import Akv, Peer
from versus.setup import Setup
from versus.table import Row

_AGENTS, _OUTPUT_TOKENS = 8, 128


def eight_at_once(setup: Setup) -> Iterator[Row]:
    depth, output_tokens = Depth(setup), setup.scaled(_OUTPUT_TOKENS)

    def speed(side: tuple[Akv | Peer, int]) -> float:
        server, agents = side
        prompts = [depth.messages(2) for _ in range(agents)]
        started = time.perf_counter()
        with ThreadPoolExecutor(agents) as clients:
            tokens = sum(clients.map(lambda prompt: server.ask(prompt, output_tokens).output_tokens, prompts))
        return tokens / (time.perf_counter() - started)

    with ExitStack() as stack:
        akv = stack.enter_context(setup.akv())
        ours = {"AKV": (akv, _AGENTS), "AKV, one agent": (akv, 1)}
        peers = {
            name: (stack.enter_context(setup.peer(name, context_tokens=output_tokens + 128, slots=_AGENTS)), _AGENTS)
            for name in setup.settings_for("eight agents")
        }
        for server, _ in (*ours.values(), *peers.values()):
            depth.fill(server)
        result = race(setup, "eight agents", speed, ours, peers)
    yield result.row("eight agents, in all", "AKV", "AKV, one agent", target=3)
    yield result.row("eight agents, in all", "AKV", target=1)


def beside_a_busy_core(setup: Setup) -> Iterator[Row]:
    depth = Depth(setup)
    with setup.akv() as server:
        depth.fill(server)
        for work, speed in (("prefill", depth.prefill), ("decode", depth.decode)):

            def beside(neighbour, speed=speed) -> float:
                with neighbour():
                    return speed(server)

            result = race(setup, work, beside, {"busy": _busy_core, "AKV, idle machine": nullcontext}, {})
            yield result.row(f"{work} with one core busy", "busy", "AKV, idle machine", target=0.4)


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE) as spinner:
        try:
            spinner.stdout.readline()
            yield
        finally:
            spinner.kill()
