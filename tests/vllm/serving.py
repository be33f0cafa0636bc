"""`akv serve` in front of a real vLLM."""

import contextlib
import re
import subprocess
import sys

from tests.system.api.wire import connect

SERVE = [sys.executable, "-m", "akv", "serve"]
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
