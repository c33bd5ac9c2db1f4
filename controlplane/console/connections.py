"""Ends the console's connections that show no token in time."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connections:
    """uvicorn waits for a request without a deadline, and only its h11 parser bounds the size of a head."""

    def __init__(self, seconds: float) -> None:
        # The timers that end each connection, by the client's address.
        self._timers: dict[Any, list[asyncio.TimerHandle]] = {}
        connections = self

        class Protocol(H11Protocol):
            def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
                super().connection_made(transport)
                later = asyncio.get_running_loop().call_later
                # The first lets a reply that is under way finish.
                connections._timers[self.client] = [
                    later(seconds, self.shutdown),
                    later(2 * seconds, transport.abort),
                ]

            def connection_lost(self, exc: Exception | None) -> None:
                connections.keep(self.client)
                super().connection_lost(exc)

        self.protocol = Protocol

    def keep(self, client: Any) -> None:
        for timer in self._timers.pop(client, ()):
            timer.cancel()
