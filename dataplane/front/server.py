"""The listener that clients connect to."""

import asyncio
import contextlib
import functools
import socket
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dataplane.background import spawn
from dataplane.front.app import App
from dataplane.http.bodies import STALL_SECONDS, BodyBudget
from dataplane.http.coalescing import CoalescedWrites
from toolway.errors import UserError
from toolway.net.asgi_server import EmbeddedServer
from toolway.net.ports import BACKLOG
from toolway.options import Tls

# Longer than the 60 s for which balancers commonly keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# Twice the longest token. A head that is still incomplete past this gets 431.
MAX_HEAD_BYTES = 64 * 1024


class _Protocol(HttpToolsProtocol):
    """uvicorn sets no bound on a request's head, nor on a response that its client does not read."""

    def __init__(self, bodies: BodyBudget, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._bodies = bodies
        self._head_bytes = self._unread_bytes = 0
        self._stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = CoalescedWrites(transport)  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        in_head = self.cycle is None or self.cycle.scope is not self.scope
        self._head_bytes = self._head_bytes + len(data) if in_head else 0
        if self._head_bytes > MAX_HEAD_BYTES:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._hold(self._socket.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._hold(0)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # After a reset, uvicorn's keep-alive timer would hold the connection's memory until it is due.
        self._unset_keepalive_if_required()
        self._hold(0)

    def _hold(self, unread: int) -> None:
        self._bodies.held += unread - self._unread_bytes
        self._unread_bytes = unread
        if self._stall:
            self._stall.cancel()
        self._stall = self.loop.call_later(STALL_SECONDS, self._check_progress) if unread else None

    def _check_progress(self) -> None:
        unread = self._socket.get_write_buffer_size()
        if unread < self._unread_bytes:
            self._hold(unread)
        else:
            self._socket.abort()


class Server(EmbeddedServer):
    def __init__(self, app: App, bodies: BodyBudget, tls: Tls, listener: socket.socket) -> None:
        super().__init__(
            app,
            tls,
            http=functools.partial(_Protocol, bodies),
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        try:
            self.config.load()
        except OSError as error:
            raise UserError(f"Cannot use {tls.cert} and {tls.key} for TLS: {error.strerror}.") from None
        self._listener = listener

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener.dup()])

    def stop_accepting(self) -> None:
        """Closing a listener resets the connections that wait in its queue, so those are taken first."""
        for server in self.servers:
            server.close()
        loop, state = asyncio.get_running_loop(), self.server_state
        protocol = functools.partial(self.config.http_protocol_class, self.config, state, {})  # type: ignore[call-arg]
        with self._listener, contextlib.suppress(OSError):
            self._listener.setblocking(False)
            while True:
                spawn(loop.connect_accepted_socket(protocol, self._listener.accept()[0], ssl=self.config.ssl))
