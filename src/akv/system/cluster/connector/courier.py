"""Makes a worker's copies on a thread and a stream of their own, so that no step waits for them."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from akv.system.cluster.connector.copier import Copier
from akv.system.cluster.connector.ledger import Copy

log = logging.getLogger("vllm.akv")  # vLLM shows only the loggers under its own


class Order(NamedTuple):
    request: str
    blocks: Sequence[Sequence[int]]  # the request's table in each group of layers
    copy: Copy


class Outcome(NamedTuple):
    order: Order
    is_save: bool
    has_failed: bool


class Courier:
    """Copies are made in the order they were given, each after all that the device had been asked to do by then."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._device: Any = torch.get_device_module(copier.device)
        self._stream = self._device.Stream()
        self._thread = ThreadPoolExecutor(1, "akv-copies", self._device.set_device, (copier.device,))
        self._under_way: deque[Future[Outcome]] = deque()

    def save(self, order: Order, is_suspect: bool = False) -> None:
        """A suspect save fails, and leaves its slots unfit to be loaded."""

        def save() -> None:
            self._copier.spoil(order.copy)
            if is_suspect:
                raise LookupError("it may have read the blocks of a load that failed")
            self._copier.save(order.blocks, order.copy)

        self._submit(order, True, save)

    def load(self, order: Order) -> None:
        self._submit(order, False, lambda: self._copier.load(order.blocks, order.copy))

    def load_now(self, order: Order) -> bool:
        """Ahead of the others, so none of them may be saving what it reads. False if it failed."""
        try:
            self._copier.load(order.blocks, order.copy)
        except Exception:
            log.exception("AKV could not load request %s", order.request)
            return False
        return True

    def collect(self) -> list[Outcome]:
        """Of the copies that have ended since the last call. It waits for none."""
        outcomes = []
        while self._under_way and self._under_way[0].done():
            outcomes.append(self._under_way.popleft().result())
        return outcomes

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, order: Order, is_save: bool, copy: Callable[[], None]) -> None:
        ready = self._device.Event()
        ready.record()

        def run() -> Outcome:
            try:
                with self._device.stream(self._stream):
                    ready.wait()
                    try:
                        copy()
                    finally:  # vLLM may give the blocks to another request as soon as it hears
                        ready.record()
                        ready.synchronize()
            except Exception:
                log.exception("AKV could not %s request %s", "save" if is_save else "load", order.request)
                return Outcome(order, is_save, has_failed=True)
            return Outcome(order, is_save, has_failed=False)

        self._under_way.append(self._thread.submit(run))
