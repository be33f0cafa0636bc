"""The engine's contract, met by vLLM. It keeps nothing of a request once that has ended."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable

from akv.system.cluster.fleet import Fleet
from akv.system.cluster.job import EditingJob, Job
from akv.system.cluster.meeting import Expectation, meet
from akv.system.cluster.plain import PlainJob
from akv.system.cluster.upstream import Upstream
from akv.system.contract import Deliver, Request, Stats, UnavailableError

_logger = logging.getLogger(__name__)

HEARTBEAT_S = 2.0


class VllmEngine:
    """All requests share one event loop, on a thread of its own."""

    def __init__(
        self,
        upstream: Upstream,
        expected: Expectation,
        stop_tokens: Iterable[int],
        is_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        """Raises `ModelError`, whose message is a clause about the upstream."""
        self._upstream, self._stop_tokens, self._is_alive = upstream, frozenset(stop_tokens), is_alive
        self._jobs: set[Job] = set()
        self._restorations = 0
        self._is_reachable = True
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="akv-upstream", daemon=True)
        self._thread.start()
        try:
            met = asyncio.run_coroutine_threadsafe(meet(upstream, expected), self._loop).result()
        except BaseException:
            self.close()
            raise
        self._fleet = met if isinstance(met, Fleet) else None
        self.traits = met.traits if isinstance(met, Fleet) else met
        self._watching = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and self._is_alive()

    def submit(self, request: Request, deliver: Deliver) -> Callable[[], None]:
        job: Job
        if self._fleet:
            job = EditingJob(request, self._fleet, self._stop_tokens)
        else:
            job = PlainJob(request, self._upstream, self.traits, self._stop_tokens)
        self._jobs.add(job)
        running = asyncio.run_coroutine_threadsafe(self._run(job, deliver), self._loop)
        running.add_done_callback(lambda _: self._jobs.discard(job))

        def cancel() -> None:
            running.cancel()

        return cancel

    def stats(self) -> Stats:
        """The cache's are those of the replica that answered last, and 0 where the connector is not used."""
        jobs, fleet = self._jobs.copy(), self._fleet
        running = sum(1 for job in jobs if job.reply)
        return Stats(
            waiting=len(jobs) - running,
            running=running,
            resident_tokens=fleet.latest.resident_tokens if fleet else 0,
            active_tokens=fleet.latest.active_tokens if fleet else 0,
            evicted_tokens=fleet.evicted_tokens if fleet else 0,
            restorations=self._restorations,
            reachable=self._is_reachable,
        )

    def close(self) -> None:
        """Aborts the requests that are left."""
        asyncio.run_coroutine_threadsafe(self._end_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _run(self, job: Job, deliver: Deliver) -> None:
        try:
            await job.run(deliver)
        except Exception as error:
            deliver(error if self.alive else UnavailableError("The engine has stopped; the server's log says why."))
        finally:
            self._restorations += job.restored

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            was_reachable, self._is_reachable = self._is_reachable, await self._upstream.is_healthy()
            if was_reachable != self._is_reachable:
                _logger.warning("The upstream %s.", "answers again" if self._is_reachable else "does not answer")

    async def _end_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._loop.shutdown_asyncgens()
        await self._upstream.close()
