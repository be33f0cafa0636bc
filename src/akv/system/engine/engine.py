import logging
from dataclasses import dataclass

from akv.system.engine.request import Request
from akv.system.engine.runner import Forward, run
from akv.system.engine.scheduler import Outcome, Scheduler
from akv.system.engine.sequence import Sequence

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Engine:
    """`prepare` may be called from any thread; the rest belongs to one."""

    forward: Forward
    scheduler: Scheduler
    window: int  # positions
    vocabulary: int
    stop_tokens: frozenset[int]
    description: str

    def prepare(self, request: Request) -> Sequence:
        """Raises `TooLongError` for a request that could never run."""
        sequence = Sequence(request, self.window, self.scheduler.cache.capacity, self.stop_tokens)
        tokens = sequence.history.tokens
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            raise ValueError(f"the prompt has a token outside the model's vocabulary of {self.vocabulary}")
        return sequence

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Outcome]:
        batch = self.scheduler.next_batch()
        if not batch:
            return []
        try:
            logits = run(self.forward, batch)
        except Exception as error:
            logger.exception("The model failed on a step")
            for work in batch:
                self.cancel(work.sequence)
            return [(work.sequence, error) for work in batch]
        return self.scheduler.commit(batch, logits)
