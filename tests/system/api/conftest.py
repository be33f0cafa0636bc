"""The real application and HTTP server in front of a scripted engine, for what a model cannot be made to do."""

import queue
import socket
import threading
from types import SimpleNamespace

import httpx2
import pytest
import uvicorn

from akv.prompt import Renderer
from akv.system.api import Chat, create_app
from akv.system.engine import Update
from tests.tiny import tiny_tokenizer

USAGE = SimpleNamespace(
    cached_tokens=1, repos_tokens=2, drop_skipped_tokens=3, computed_tokens=4, history_tokens=10, active_tokens=7
)


class ScriptedWorker:
    """Says `script` and stops. With `script` None it says nothing, and the test speaks through the job."""

    def __init__(self):
        self.tokenizer = tiny_tokenizer()
        self.reset()

    def reset(self):
        self.alive, self.script, self.jobs = True, "ok", queue.Queue()

    def submit(self, request, deliver):
        def say(text, finish_reason=None):
            *tokens, last = self.tokenizer.encode(text)
            for token in tokens:
                deliver(Update(token, USAGE))
            deliver(Update(last, USAGE, finish_reason))

        job = SimpleNamespace(request=request, say=say, fail=deliver, cancelled=threading.Event())
        self.jobs.put(job)
        if self.script is not None:
            say(self.script + "<|im_end|>", "stop")
        return job.cancelled.set

    def next_job(self):
        return self.jobs.get(timeout=10)


@pytest.fixture(scope="session")
def scripted_server():
    worker = ScriptedWorker()
    chat = Chat("maker/tiny", 2048, Renderer(worker.tokenizer), worker)
    server = uvicorn.Server(uvicorn.Config(create_app(chat), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx2.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False) as client:
            yield worker, client
        server.should_exit = True
        thread.join()


@pytest.fixture
def worker(scripted_server):
    scripted_server[0].reset()
    return scripted_server[0]


@pytest.fixture
def client(scripted_server, worker):
    return scripted_server[1]
