import contextlib

import pytest

from akv.system.cluster import job, meeting, proof
from tests.support.engines import engine_on_fake
from tests.support.fake_vllm import serving


@pytest.fixture(scope="session")
def fake_server():
    with serving() as server:
        yield server


@pytest.fixture
def fake(fake_server, monkeypatch):
    monkeypatch.setattr(job, "PAUSES_S", [0] * len(job.PAUSES_S))
    monkeypatch.setattr(meeting, "_GREETINGS", 8)
    fake_server.reset()
    return fake_server


@pytest.fixture
def start(fake, monkeypatch):
    """`start(*replicas)` gives a worker on them. The proof would fill their stores, so it runs only if asked for."""
    longest_tokens = proof.LONGEST_TOKENS
    with contextlib.ExitStack() as stack:

        def start(*replicas, stop_tokens=(), spell=None, proves=False, **settings):
            monkeypatch.setattr(proof, "LONGEST_TOKENS", longest_tokens if proves else 2**31)
            fake.reset(*replicas, **settings)
            worker = stack.enter_context(engine_on_fake(fake, stop_tokens, spell=spell))
            fake.bodies.clear()
            return worker

        yield start
