"""Chooses each step's rows: one token for every reply in progress, and a chunk of the prompts, oldest first."""

from collections import deque
from dataclasses import dataclass

from akv.system.cache import Cache, Lease, Rows
from akv.system.engine.request import Update
from akv.system.engine.sampling import Logits
from akv.system.engine.sequence import Sequence

Outcome = tuple[Sequence, Update | Exception]


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    rows: list[Rows]
    samples: bool  # its last row gives the next token


class Scheduler:
    def __init__(
        self, cache: Cache, *, chunk_tokens: int = 256, output_allowance_tokens: int = 1024, max_running: int = 64
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Lease] = {}
        self._chunk_tokens = chunk_tokens
        self._output_allowance_tokens = output_allowance_tokens
        self._max_running = max_running
        # Planning a long history outlasts a step of decoding, so a refused one tries again only if room may have come.
        self._refused: Sequence | None = None

    def next_batch(self) -> list[Work]:
        batch = []
        budget_tokens = self._chunk_tokens
        queue = deque(self.running)
        # Admitting only when there is budget left lets a request find what those before it have just computed.
        while queue or (budget_tokens and self._admit(queue)):
            sequence = queue.popleft()
            lease = self.running[sequence]
            if lease.in_prefill and not budget_tokens:
                continue
            if rows := self.cache.take(lease, budget_tokens if lease.in_prefill else 1):
                budget_tokens -= len(lease.in_flight) if lease.in_prefill else 0
                batch.append(Work(sequence, rows, samples=len(lease.in_flight) == lease.pending_tokens))
            else:
                self._pause(sequence)
        return batch

    def commit(self, batch: list[Work], logits: Logits) -> list[Outcome]:
        """`logits` has a row for each piece of work that samples."""
        for work in batch:
            lease = self.running[work.sequence]
            if lease.in_prefill:
                self._refused = None
            self.cache.settle(lease)
        sampling = [work.sequence for work in batch if work.samples]
        return [(sequence, self._sample(sequence, row)) for sequence, row in zip(sampling, logits, strict=True)]

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. What it has computed stays in the cache."""
        self._refused = None
        if sequence in self.running:
            self.cache.close(self.running.pop(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _admit(self, queue: deque[Sequence]) -> bool:
        if not self.waiting or self.waiting[0] is self._refused or len(self.running) >= self._max_running:
            return False
        first = self.waiting[0]
        lease = self.cache.open(first.history, first.salt, min(first.tokens_left, self._output_allowance_tokens))
        if lease is None:
            self._refused = first
            return False
        self.running[self.waiting.popleft()] = lease
        queue.append(first)
        return True

    def _pause(self, sequence: Sequence) -> None:
        sequence.absorb(self.running[sequence].reply)
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _sample(self, sequence: Sequence, logits: Logits) -> Update | Exception:
        lease = self.running[sequence]
        try:
            update = sequence.next_update(logits, lease.usage)
        except Exception as error:  # logits that are not finite, or anything from the request's guide
            self.remove(sequence)
            return error
        lease.reply.append(update.token)
        if update.finish_reason:
            self.remove(sequence)
        return update
