"""Runs the application until a signal stops it."""

import signal
import socket
from collections.abc import Callable

import uvicorn

from akv.system.api.app import create_app
from akv.system.api.chat import Chat


def run_server(chat: Chat, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Returns after Ctrl-C or SIGTERM. Call it on the main thread."""
    server = _Server(chat, on_ready)
    # Having shut down, uvicorn sends the signal again to the handler it found, and the default would end the process.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, chat: Chat, on_ready: Callable[[], None]):
        config = uvicorn.Config(
            create_app(chat),
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so none is closed as it is reused
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._chat = chat
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._chat.close()
        await super().shutdown(sockets)
