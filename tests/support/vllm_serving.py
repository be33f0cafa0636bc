"""`akv serve` in front of a real vLLM."""

import contextlib
import re
import subprocess
import sys
from functools import partial

import pytest

from tests.support.blindness import MARGIN, expect
from tests.support.exactness import reference
from tests.support.wire import complete, connect

SERVE = [sys.executable, "-m", "akv", "serve"]
TOLERANCE = 1e-3
PROBE = {"temperature": 0, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}


@contextlib.contextmanager
def serving(command, environment=None):
    """Yields a client and the start-up line. The server must stop cleanly."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stdout.readline()
            assert "http://" in line, "the server did not start"
            with connect(re.search(r"http://[^\s/]+", line)[0]) as client:
                client.timeout = 600
                yield client, line
        finally:
            process.terminate()
    assert process.returncode == 0


def rows_of(reply):
    """For each token of a reply, its bytes and the log-probabilities of the likeliest."""
    entries = reply["choices"][0]["logprobs"]["content"]
    return [entry["bytes"] for entry in entries], [top["logprob"] for entry in entries for top in entry["top_logprobs"]]


def assert_same(reply, wanted):
    assert rows_of(reply)[0] == rows_of(wanted)[0]
    assert rows_of(reply)[1] == pytest.approx(rows_of(wanted)[1], abs=TOLERANCE)


def assert_exact(model, request, updates):
    """An engine's whole reply, against the reference."""
    rows_of = partial(reference, model, request.tokens, reply=tuple(update.token for update in updates[:-1]))
    assert len(updates) == request.sampling.max_tokens
    for update, row in zip(updates, expect(rows_of, request.operations, TOLERANCE), strict=True):
        tokens, logprobs = zip(*update.top_logprobs, strict=True)
        assert logprobs == pytest.approx(row[list(tokens)].tolist(), abs=TOLERANCE)


def assert_operations_tell(embedded, fields, *with_fewer):
    """That `assert_same` would fail on a reply to `fields` with each of these changes, which leave operations out."""

    def first_row(changes):
        return rows_of(complete(embedded, **fields | PROBE | {"max_tokens": 1, "cache_salt": "aside"} | changes))[1]

    for changes in with_fewer:
        assert first_row(changes) != pytest.approx(first_row({}), abs=MARGIN * TOLERANCE), f"blind to {changes}"
