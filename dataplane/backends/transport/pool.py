"""The idle connections to one origin.

aiohttp's connector has a pool too, but taking a connection from it and giving it back costs a twentieth of
a whole call. So the connector only opens connections, and they stay checked out until they are closed.
"""

import asyncio
from collections import deque
from time import monotonic

from aiohttp.connector import Connection

# A request that crosses the backend's closing of an idle connection is lost, and cannot be repeated.
# uvicorn, Node and Apache close after 5 s, so a connection is given up before that.
IDLE_SECONDS = 4.0


def hang_up(connection: Connection) -> None:
    if (protocol := connection.protocol) is not None:
        protocol.abort()
        connection.close()


class Pool:
    def __init__(self) -> None:
        # Each connection with the time at which it is given up, the oldest first.
        self._idle: deque[tuple[Connection, float]] = deque()
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    def take(self) -> Connection | None:
        """The connection that was used last, so that those which are not needed idle out."""
        now = monotonic()
        while self._idle:
            connection, expires = self._idle.pop()
            protocol = connection.protocol
            # What a backend sent on an idle connection must not pass for the reply to the next request.
            if (
                protocol is not None
                and protocol.is_connected()
                and not protocol.should_close
                and now < expires
            ):
                return connection
            hang_up(connection)
        return None

    def put(self, connection: Connection) -> None:
        """Take back a connection whose reply has ended."""
        if self._closed or (protocol := connection.protocol) is None or protocol.should_close:
            connection.close()
            return
        self._idle.append((connection, monotonic() + IDLE_SECONDS))
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_expired)

    def _close_expired(self) -> None:
        now, self._sweep = monotonic(), None
        while self._idle and self._idle[0][1] <= now:
            self._idle.popleft()[0].close()
        if self._idle:
            self._sweep = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_expired)

    def close(self) -> None:
        self._closed = True
        if self._sweep:
            self._sweep.cancel()
        while self._idle:
            hang_up(self._idle.pop()[0])
