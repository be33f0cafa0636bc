"""Chooses each step's rows: a token and a draft for every reply in progress, and a chunk that the prompts share."""

from collections import deque
from dataclasses import dataclass

from akv.system.cache import Cache, Lease, Recurrence, Rows, Usage, Wait
from akv.system.contract import Generation, TooCostlyError, Update
from akv.system.embedded.drafting import Drafter, Pace
from akv.system.embedded.sampling import Output, Penalties, Sampler, next_token


class Sequence:
    """A generation on its way through the loop."""

    def __init__(self, generation: Generation, drafter: Drafter | None = None) -> None:
        self.generation, self.drafter, self._penalties = generation, drafter, Penalties(generation)
        self._sampler = Sampler(generation.request.sampling, generation.request.guide, generation.request.guard)

    def open(self, cache: Cache, allowance_tokens: int) -> Lease | Wait | str:
        """After a pause the reply so far is part of the history, which is restored like any other."""
        generation, reply = self.generation, self.generation.reply
        history = generation.history.extended(reply)
        output_tokens = min(generation.tokens_left, allowance_tokens)
        return cache.open(history, generation.request.salt, output_tokens, len(reply), generation.most_computed_tokens)

    def report_progress(self, lease: Lease) -> None:
        if (hear := self.generation.request.hear_progress) and not self.generation.reply:
            hear(lease.done, len(lease.needs.compute))

    def next_updates(self, rows: Output, draft: list[int], usage: Usage) -> list[Update | Exception]:
        """Each token is chosen as if there were no draft. Where it is the draft's, the next row is the next token's."""
        updates, top = list[Update | Exception](), self.generation.request.sampling.top_logprobs
        try:
            for number, guess in enumerate([*draft, None]):
                token, logprob, likeliest = next_token(rows[number], self._penalties, self._sampler, top)
                updates.append(update := self.generation.add(token, usage, logprob, likeliest))
                if update.finish_reason or update.token != guess:
                    break
        except Exception as error:  # logits that are not finite, or anything from the request's guide
            updates.append(error)
        return updates


Outcome = tuple[Sequence, Update | Exception]


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    rows: list[Rows]
    samples: bool  # its last row before the draft's gives the next token
    is_reply: bool
    recurrence: Recurrence | None
    draft: list[int]  # the tokens of its last rows

    @property
    def wanted_rows(self) -> int:
        """How many of its last rows' logits are of use."""
        return self.samples + len(self.draft)


class Scheduler:
    def __init__(
        self, cache: Cache, *, chunk_tokens: int = 256, output_allowance_tokens: int = 1024, max_running: int = 64
    ) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Lease] = {}
        self.pauses = self.drafted_tokens = self.accepted_tokens = 0
        self.pace = Pace()
        self._chunk_tokens = chunk_tokens
        self._output_allowance_tokens = output_allowance_tokens
        self._max_running = max_running
        # Planning a long history outlasts a step of decoding, so a refused one tries again only if room may have come.
        self._refused: Sequence | None = None
        self._waits: dict[Sequence, Wait] = {}

    def next_batch(self) -> list[Work]:
        self._use_disk()
        batch = []
        shares = self._shares()
        replies = sum(not lease.in_prefill for lease in self.running.values())
        for sequence, lease in list(self.running.items()):
            if not (limit_tokens := shares.get(lease, 0) if lease.in_prefill else lease.pending_tokens):
                continue
            draft = self._draft(sequence, lease, replies)
            if rows := self.cache.take(lease, limit_tokens, draft):
                samples = len(lease.in_flight) >= lease.pending_tokens
                batch.append(Work(sequence, rows, samples, not lease.in_prefill, lease.recurrence, draft))
            else:
                self.pauses += 1
                self._requeue(sequence)
        return batch

    def commit(self, batch: list[Work], logits: Output, seconds: float) -> list[Outcome]:
        """`logits` has the wanted rows of each piece of work, and took so many `seconds`."""
        leases = [self.running[work.sequence] for work in batch]
        if all(work.is_reply for work in batch):
            self.pace.record(len(batch), sum(len(lease.in_flight) for lease in leases), seconds)
        outcomes: list[Outcome] = []
        stop = 0
        for work, lease in zip(batch, leases, strict=True):
            start, stop = stop, stop + work.wanted_rows
            if not work.draft:
                self.cache.settle(lease)
                work.sequence.report_progress(lease)
            updates = work.sequence.next_updates(logits[start:stop], work.draft, lease.usage) if work.samples else []
            if work.draft:
                self.cache.settle(lease, rejected_tokens=work.wanted_rows - len(updates))
                self.drafted_tokens += len(work.draft)
                self.accepted_tokens += len(updates) - 1
            lease.reply += [update.token for update in updates if isinstance(update, Update)]
            outcomes += [(work.sequence, update) for update in updates]
        for sequence, outcome in outcomes:
            if isinstance(outcome, Exception) or outcome.finish_reason:
                self.remove(sequence)
        return outcomes

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. What it has computed stays in the cache."""
        self._refused = None
        if sequence in self.running:
            self.cache.close(self.running.pop(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._waits.pop(sequence, None)

    def admit(self) -> list[Outcome]:
        """In order of arrival. Only a request that waits for another to compute their common prefix is passed."""
        ended: list[Outcome] = []
        for sequence in list(self.waiting):
            if sequence is self._refused or len(self.running) >= self._max_running:
                break
            if sequence in self._waits and self._waits[sequence].tokens_left:
                continue
            self._waits.pop(sequence, None)
            match sequence.open(self.cache, self._output_allowance_tokens):
                case Lease() as lease:
                    self.waiting.remove(sequence)
                    self.running[sequence] = lease
                    sequence.report_progress(lease)
                case Wait() as wait:
                    self._waits[sequence] = wait
                case "too costly":
                    self.waiting.remove(sequence)
                    ended.append((sequence, TooCostlyError()))
                case _:
                    self._refused = sequence
                    break
        return ended

    def _use_disk(self) -> None:
        if not (spill := self.cache.spill):
            return
        spill.advance()
        self.cache.holds.save_idle(shares_time=bool(self.running))
        loading = {sequence: lease for sequence, lease in self.running.items() if lease.is_loading}
        for sequence, lease in loading.items():
            if not self.cache.load(lease, -(-spill.step_tokens // len(loading))):
                self._requeue(sequence)

    def _shares(self) -> dict[Lease, int]:
        """Half of the chunk is the oldest prompt's, so that none starves. The rest goes to those nearest their end."""
        ready = [lease for lease in self.running.values() if lease.in_prefill and not lease.is_loading]
        goals = [(lease.pending_tokens, lease) for lease in ready]
        shares = dict.fromkeys(ready, 0)
        goals += [(wait.tokens_left, wait.lease) for wait in self._waits.values() if wait.lease in shares]
        oldest = [(min(lease.pending_tokens, -(-self._chunk_tokens // 2)), lease) for lease in ready[:1]]
        budget_tokens = self._chunk_tokens
        for goal_tokens, lease in [*oldest, *sorted(goals, key=lambda goal: goal[0])]:
            added_tokens = min(budget_tokens, max(0, goal_tokens - shares[lease]))
            shares[lease] += added_tokens
            budget_tokens -= added_tokens
        return shares

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _draft(self, sequence: Sequence, lease: Lease, replies: int) -> list[int]:
        """A hybrid that is making up for a wrong draft gets none, or its pending tokens could pile up."""
        if not sequence.drafter or lease.in_prefill or lease.pending_tokens > 1:
            return []
        most_tokens = min(self.pace.most_tokens(replies), sequence.generation.tokens_left - 1)
        if (most_tokens := self.cache.room_for_draft(lease, most_tokens)) < 1:
            return []
        # A hybrid's wrong draft costs its right part too.
        least_odds = self.pace.least_odds ** (0.5 if lease.recurrence else 1)
        return sequence.drafter.draft(most_tokens, least_odds)
