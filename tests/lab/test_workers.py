import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from akv.lab.workers import Workers


def square(shared, number):
    """The caller's first item lasts until a worker has taken one."""
    caller, mark, fate = shared
    if os.getpid() == caller:
        while not mark.exists():
            time.sleep(0.01)
    else:
        mark.touch()
        if fate == "dies":
            os._exit(1)
    if fate == "raises":
        raise ValueError("no square")
    return number * number, os.getpid()


@pytest.mark.parametrize(("fate", "processes"), [("works", 2), ("dies", 1)])
def test_results_come_in_order_whatever_becomes_of_a_worker(tmp_path, fate, processes):
    before = multiprocessing.active_children()
    with Workers(1, (os.getpid(), tmp_path / "mark", fate)) as workers:
        results = workers.map(square, range(20))
        while not (tmp_path / "mark").exists():
            time.sleep(0.01)
        squares, pids = zip(*results, strict=True)
    assert squares == tuple(number * number for number in range(20))
    assert len({*pids, os.getpid()}) == processes
    assert multiprocessing.active_children() == before


def test_an_error_is_raised_in_the_caller_and_printed_by_nobody(tmp_path, capfd):
    with (
        pytest.raises(ValueError, match="no square"),
        Workers(1, (os.getpid(), tmp_path / "mark", "raises")) as workers,
    ):
        list(workers.map(square, range(3)))
    assert capfd.readouterr().err == ""


INTERRUPTED = """
import multiprocessing, signal, time
from akv.lab.workers import Workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
try:
    with Workers(2, None):
        print("started", flush=True)
        time.sleep(600)
except KeyboardInterrupt:
    print(multiprocessing.active_children())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it signals a process group")
def test_ctrl_c_ends_the_workers_quietly_even_as_they_start():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "started\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.read() == "[]\n"
