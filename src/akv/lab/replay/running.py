"""Runs replays side by side. Each is one agent, which sends its next request when the last is answered."""

import queue
import secrets
import threading
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

from akv.agent.types import BackendError
from akv.lab.errors import LabError
from akv.lab.replay.replay import Replay, Turn


class _Outcome(NamedTuple):
    replay: Replay
    result: Turn | BaseException
    wall_s: float


def run_replays(replays: Sequence[Replay], concurrency: int) -> Generator[Replay, None, None]:
    """Yields a replay each time it has a new turn or an error. Only the caller's thread changes them."""
    outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
    stopped = threading.Event()
    waiting, running = list(reversed(replays)), 0
    try:
        while waiting or running:
            while waiting and running < concurrency:
                running += 1
                waiting[-1].started_at = time.time()
                # As a daemon, since a request cannot be called back and Ctrl-C should not wait for it.
                threading.Thread(target=_send, args=(waiting.pop(), outcomes, stopped), daemon=True).start()
            replay, result, wall_s = outcomes.get()
            replay.wall_s = wall_s
            if isinstance(result, Turn):
                replay.turns.append(result)
            elif isinstance(result, BackendError | LabError):
                replay.error = result
            else:
                raise result
            running -= replay.is_over
            if has_lost_the_server(replay):
                waiting.clear()
            yield replay
    finally:
        stopped.set()


def has_lost_the_server(replay: Replay) -> bool:
    return isinstance(replay.error, BackendError) and replay.error.http_status is None


def _send(replay: Replay, outcomes: queue.SimpleQueue[_Outcome], stopped: threading.Event) -> None:
    # With a salt of its own, a replay reuses its own prefix and nothing that another left behind.
    salt, started_s = replay.setup.cache_salt or secrets.token_hex(16), time.perf_counter()
    try:
        for request in replay.plan:
            if not stopped.is_set():
                outcomes.put(_Outcome(replay, replay.measure(request, salt), time.perf_counter() - started_s))
    except BaseException as error:
        outcomes.put(_Outcome(replay, error, time.perf_counter() - started_s))
