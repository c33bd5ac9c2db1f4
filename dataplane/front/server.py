"""The listener that clients connect to."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Iterator

import uvicorn

from dataplane.background import spawn
from dataplane.front.app import App
from toolway.errors import UserError
from toolway.options import Tls
from toolway.ports import BACKLOG

# Longer than the 60 s for which balancers commonly keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, app: App, tls: Tls, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            ssl_ca_certs=tls.ca and str(tls.ca),
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
        )
        try:
            config.load()
        except OSError as error:
            raise UserError(f"Cannot use {tls.cert} and {tls.key} for TLS: {error.strerror}.") from None
        super().__init__(config)
        self._listener = listener

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker handles signals itself."""
        yield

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
