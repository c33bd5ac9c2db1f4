"""The listener that clients connect to."""

import asyncio
import contextlib
import functools
import socket

from dataplane.background import spawn
from dataplane.fairness.memory import Memory
from dataplane.front.app import App
from dataplane.front.connection import HEAD_SECONDS, Connection
from dataplane.http.coalescing import Outbox
from toolway.errors import UserError
from toolway.net.asgi_server import EmbeddedServer
from toolway.net.ports import BACKLOG
from toolway.options import Tls

# Longer than the 60 s for which balancers commonly keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75


class Server(EmbeddedServer):
    def __init__(self, app: App, memory: Memory, tls: Tls, listener: socket.socket) -> None:
        super().__init__(
            app,
            tls,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        try:
            self.config.load()
        except OSError as error:
            raise UserError(f"Cannot use {tls.cert} and {tls.key} for TLS: {error.strerror}.") from None
        self._listener = listener
        self._connection = functools.partial(Connection, memory, Outbox(), self.config, self.server_state, {})

    async def run_until_stopped(self) -> None:
        await self.serve()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own would give a client a minute for its TLS handshake."""
        server = await asyncio.get_running_loop().create_server(
            self._connection,
            sock=self._listener.dup(),
            backlog=BACKLOG,
            ssl=self.config.ssl,
            ssl_handshake_timeout=HEAD_SECONDS if self.config.ssl else None,
        )
        self.servers, self.started = [server], True

    def stop_accepting(self) -> None:
        """Closing a listener resets the connections that wait in its queue, so those are taken first."""
        for server in self.servers:
            server.close()
        loop, protocol = asyncio.get_running_loop(), self._connection
        with self._listener, contextlib.suppress(OSError):
            self._listener.setblocking(False)
            while True:
                spawn(loop.connect_accepted_socket(protocol, self._listener.accept()[0], ssl=self.config.ssl))
