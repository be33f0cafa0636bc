"""Carries a reply's updates from the engine's thread to the event loop.

Each time the loop wakes, it and the client take a core from the model. So while tokens come quickly, they are collected
at each beat of one clock that all replies share. The first and the last never wait.
"""

import asyncio
import contextlib
from collections import deque

from akv.system.contract import Update

BEAT_S = 0.04


class Updates:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ready: asyncio.Queue[Update | BaseException] = asyncio.Queue()
        self._loop = loop
        self._arrived = deque[Update | BaseException]()
        self._will_collect = False
        self._beat: asyncio.TimerHandle | None = None

    def put(self, update: Update | BaseException) -> None:
        """From any thread."""
        self._arrived.append(update)
        if not self._will_collect or _is_last(update):
            self._will_collect = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        if self._beat:
            self._beat.cancel()
        self._will_collect, self._beat, update = False, None, None
        while self._arrived:
            self.ready.put_nowait(update := self._arrived.popleft())
        if update is not None and not _is_last(update):
            self._will_collect = True
            self._beat = self._loop.call_at((self._loop.time() // BEAT_S + 1) * BEAT_S, self._collect)


def _is_last(update: Update | BaseException) -> bool:
    return not isinstance(update, Update) or update.finish_reason is not None
