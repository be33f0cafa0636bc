"""Processes that take on part of a list of work, beside the one that asks.

They only save time. The caller does whatever none of them has begun, or has failed at, so it never waits for one to
start, and every error is raised in the caller.
"""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

_Shared = TypeVar("_Shared")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Task = tuple[Future[Any], Callable[[Any, Any], Any], Any]


def spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


class Workers(Generic[_Shared]):
    """Each gets a copy of `shared` as it starts. They are spawned: a tokenizer's threads would not survive a fork."""

    def __init__(self, count: int, shared: _Shared) -> None:
        self._count, self._shared = count, shared
        self._processes: list[BaseProcess] = []
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()

    def __enter__(self) -> Self:
        if not self._count:
            return self
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are taken
        context, shared = multiprocessing.get_context("spawn"), pickle.dumps(self._shared)
        # Ctrl-C reaches them too. They inherit this, and so print no traceback even while they start.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for _ in range(self._count):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
                theirs.close()
                self._processes.append(process)
                threading.Thread(target=_feed, args=(ours, shared, self._tasks), daemon=True).start()
        finally:
            signal.signal(signal.SIGINT, handler)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()
            self._tasks.put(None)
        for process in self._processes:
            process.join()

    def map(self, work: Callable[[_Shared, _Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
        """The results, in order, none of which may be None. The workers begin at once, and the caller as it asks."""
        futures: list[Future[_Result | None]] = [Future() for _ in items]
        for future, item in zip(futures, items, strict=True):
            self._tasks.put((future, work, item))

        def results() -> Iterator[_Result]:
            own: dict[int, _Result] = {}
            later = iter(range(len(items)))
            for number, future in enumerate(futures):
                while not future.done() and (other := next(later, None)) is not None:
                    if futures[other].cancel():
                        own[other] = work(self._shared, items[other])
                result = own.pop(number) if future.cancelled() else future.result()
                yield work(self._shared, items[number]) if result is None else result

        return results()


def _feed(connection: Connection, shared: bytes, tasks: SimpleQueue[_Task | None]) -> None:
    with connection, suppress(EOFError, OSError):
        connection.send_bytes(shared)
        connection.recv()
        while task := tasks.get():
            future, work, item = task
            if future.set_running_or_notify_cancel():
                result = None
                try:
                    connection.send((work, item))
                    result = connection.recv()
                finally:
                    future.set_result(result)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows does not pass it on
    with suppress(Exception):  # the caller has gone, or else will meet the same error and report it
        shared = connection.recv()
        connection.send("ready")
        while True:
            work, item = connection.recv()
            connection.send(work(shared, item))
