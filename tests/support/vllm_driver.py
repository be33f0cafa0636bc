"""The least that a server must do to use the connector, and the judge of what comes back."""

import random
from functools import partial

import httpx

from akv.system.cache import History, Operation
from akv.system.cluster.planning import Route
from akv.system.cluster.protocol import RECEIPT, Probe, Segments, plan_for, read_report, served
from tests.support.blindness import expect
from tests.support.schedules import reference_logprobs

SAMPLING = {"temperature": 0, "logprobs": 20, "ignore_eos": True, "return_tokens_as_token_ids": True}


class Driver:
    def __init__(self, url, model=None, tolerance=1e-3, headers=None):
        self.client = httpx.Client(base_url=url, timeout=300, trust_env=False, headers=headers)
        self.model, self.tolerance = model, tolerance
        self.handshake = self.probe().handshake
        self.computed_tokens = 0
        self.worst = 0.0

    def post(self, body):
        return self.client.post("/v1/completions", json=body)

    def probe(self, segments=()):
        return read_report(self.post(Probe(tuple(segments)).body()).raise_for_status().json())

    def plan(self, tokens, operations=(), salt="", max_tokens=1, segment=None):
        history = History(tokens, operations)
        segment = len(history.operations) if segment is None else segment
        return plan_for(history, Segments(history, salt), segment, self.handshake.identity, max_tokens)

    def run(self, plan):
        (choice,) = self.post(plan.body() | SAMPLING).raise_for_status().json()["choices"]
        assert served(choice)
        self.computed_tokens += int(choice["stop_reason"].removeprefix(RECEIPT))
        return choice

    def restore(self, tokens, operations, salt="", segment=None):
        """Runs each earlier segment of which this one, or the last, sees an entry that is missing."""
        if self.handshake.checkpoint_tokens:
            return self._restore_hybrid(History(tokens, operations), salt)
        plan = self.plan(tokens, operations, salt, segment=segment)
        keys = [part.key for part in Segments(History(tokens, operations), salt)]
        found = self.probe(plan.segments).segments
        missing = {
            keys.index(plan.segments[load.segment].key)
            for load in plan.loads
            if not any(start <= load.start and load.stop <= stop for start, stop in found[load.segment].resident)
        }
        for number in sorted(missing):
            self.restore(tokens, operations, salt, number)
            self.run(self.plan(tokens, operations, salt, segment=number))
        return None

    def _restore_hybrid(self, history, salt):
        segments = Segments(history, salt)
        route = Route(history, segments, dict(enumerate(self.probe(segments).segments)), is_hybrid=True)
        for plan in route.restorations(self.handshake.identity):
            self.run(plan)

    def ask(self, tokens, operations=(), salt="", max_tokens=3):
        """Returns the reply, once it has agreed with the reference."""
        self.restore(tokens, operations, salt)
        return self.judge(tokens, operations, self.run(self.plan(tokens, operations, salt, max_tokens)), max_tokens)

    def judge(self, tokens, operations, choice, max_tokens):
        reply = [token_of(name) for name in choice["logprobs"]["tokens"]]
        assert len(reply) == max_tokens
        expected = expect(partial(reference_logprobs, self.model, tokens, reply=reply[:-1]), operations, self.tolerance)
        for top, logprobs in zip(choice["logprobs"]["top_logprobs"], expected, strict=True):
            wanted = {name: logprobs[token_of(name)].item() for name in top}
            apart = max(abs(top[name] - wanted[name]) for name in top)
            assert apart <= self.tolerance, f"{apart:.2g} from the reference"
            self.worst = max(self.worst, apart)
        return reply


def token_of(name):
    return int(name.removeprefix("token_id:"))


def text(length, seed):
    return random.Random(seed).choices(range(3, 259), k=length)


def agent(driver, salt, turns, reposition=True):
    """Yields each request once it is answered. It keeps a system prompt and its last three turns."""
    tokens, operations, starts = text(30, "system"), [], []
    for turn in range(turns):
        starts.append(len(tokens))
        tokens = tokens + text(38, f"{salt} {turn}")
        if turn >= 3:
            operations = [*operations, Operation(len(tokens), ((starts[-4], starts[-3]),), reposition)]
        tokens = [*tokens, 1, 4]
        reply = driver.ask(tokens, operations, salt, max_tokens=4)
        yield tokens, operations
        tokens = tokens + reply
