from contextlib import closing
from queue import SimpleQueue

import pytest

from akv.system.contract import Request, Sampling
from akv.system.embedded.engine import EmbeddedEngine
from tests.support.engines import collect, submit
from tests.support.hashing import hash_engine, request_of

SHORT = Request([6], sampling=Sampling(max_tokens=1, ignore_eos=True))


def run(worker, request):
    outcomes = SimpleQueue()
    worker.submit(request, outcomes.put)
    return outcomes.get(timeout=60)


def test_a_dead_engine_fails_its_requests_and_takes_no_more(engine, monkeypatch):
    monkeypatch.setattr(engine.scheduler, "next_batch", lambda: 1 / 0)
    worker = EmbeddedEngine(engine)
    assert isinstance(run(worker, SHORT), RuntimeError)
    assert not worker.alive
    with pytest.raises(RuntimeError, match="stopped"):
        run(worker, SHORT)
    worker.close()


def test_a_listener_that_fails_ends_its_request_alone():
    heard = []
    with closing(EmbeddedEngine(hash_engine(64))) as worker:
        worker.submit(request_of([5], max_tokens=8), lambda update: heard.append(update) or 1 / (len(heard) - 2))
        assert len(collect(submit(worker, request_of([6], max_tokens=20)))) == 20
    assert len(heard) == 2
