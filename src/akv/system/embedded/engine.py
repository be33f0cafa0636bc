"""The engine's contract, met by the loop on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from akv.system.contract import Deliver, Request, Stats, Update
from akv.system.embedded.loop import Loop
from akv.system.embedded.scheduler import Sequence

logger = logging.getLogger(__name__)

_STOPPED = "the engine has stopped"


class EmbeddedEngine:
    def __init__(self, loop: Loop) -> None:
        self.alive = True
        self.traits = loop.traits
        self._loop = loop
        self._listeners: dict[Sequence, Deliver] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run between steps
        self._arriving = 0  # requests in the inbox
        self._lock = threading.Lock()  # so that no request enters the inbox after its last reading
        self._thread = threading.Thread(target=self._run, name="akv-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, deliver: Deliver) -> Callable[[], None]:
        """`deliver` is called on the engine's thread."""
        sequence = self._loop.prepare(request)

        def start() -> None:
            self._listeners[sequence] = deliver
            with self._lock:
                self._loop.add(sequence)
                self._arriving -= 1

        with self._lock:
            if not self.alive:
                raise RuntimeError(_STOPPED)
            self._arriving += 1
            self._inbox.put(start)
        return lambda: self._inbox.put(lambda: self._cancel(sequence))

    def stats(self) -> Stats:
        """From any thread. During a step, the numbers may be from moments slightly apart."""
        scheduler = self._loop.scheduler
        cache, spill = scheduler.cache, scheduler.cache.spill
        with self._lock:
            waiting = self._arriving + len(scheduler.waiting)
        return Stats(
            waiting=waiting,
            running=len(scheduler.running),
            resident_tokens=cache.resident_tokens,
            active_tokens=cache.active_tokens,
            evicted_tokens=cache.holds.evicted_tokens,
            restorations=cache.restorations,
            pauses=scheduler.pauses,
            spilled_tokens=spill.spilled_tokens if spill else 0,
            spill_bytes=spill.folder.size_bytes if spill else 0,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
        )

    def close(self) -> None:
        """Finishes the step under way, fails the requests that are left, and spills the held conversations."""
        self._inbox.put(self._stop)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self.alive:
                try:
                    task = self._inbox.get(timeout=self._loop.rest_s)
                except Empty:
                    for sequence, outcome in self._loop.step():
                        if sequence in self._listeners:  # or its listener failed on an earlier token
                            self._deliver(sequence, outcome)
                else:
                    task()
            self._loop.close()  # not after a death, when the books may be wrong
        except Exception:
            logger.exception("The engine has died")
            self._stop()
        while not self._inbox.empty():
            self._inbox.get()()
        for sequence in list(self._listeners):
            self._deliver(sequence, RuntimeError(_STOPPED))

    def _stop(self) -> None:
        with self._lock:
            self.alive = False

    def _cancel(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None) and self.alive:
            self._loop.cancel(sequence)

    def _deliver(self, sequence: Sequence, outcome: Update | Exception) -> None:
        try:
            self._listeners[sequence](outcome)
        except Exception:
            logger.exception("A request's listener failed, so the request is cancelled")
        else:
            if isinstance(outcome, Update) and not outcome.finish_reason:
                return
        self._cancel(sequence)
