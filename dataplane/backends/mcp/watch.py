"""Keeps a session's change events and resource updates flowing, across restarts of its backend.

One task per session listens, and starts over after a pause whenever its connection ends. A modern server
is told the subscribed URIs in the listen request itself, so a change of URIs starts a new request. A legacy
server is told of each URI by a request of its own, and again on every new connection.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from dataplane.backends.clock import Clock
from dataplane.backends.mcp.connections.base import Connection
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.transport.deadline import Deadline
from dataplane.background import spawn
from dataplane.errors import METHOD_NOT_FOUND, BackendError, Overloaded, RpcError
from dataplane.protocol.exchange import ClientProfile
from toolway.backoff import Backoff
from toolway.identity import Caller

log = logging.getLogger(__name__)
T = TypeVar("T")

# How long whoever starts listening waits for the backend to confirm it, so as to miss no event.
CONFIRMATION_SECONDS = 2.0


class WatchedSession(Protocol):
    caller: Caller | None
    client: ClientProfile

    @property
    def is_open(self) -> bool: ...

    async def run(self, work: Callable[[Connection, Deadline], Awaitable[T]], *, safe: bool) -> T: ...


class Watch:
    """With `lazy`, change events alone are no reason to start a child process or to keep one."""

    def __init__(self, session: WatchedSession, clock: Clock, lazy: bool) -> None:
        self._session, self._clock, self._lazy = session, clock, lazy
        self.uris: set[str] = set()
        # Those that the current connection has yet to hear of.
        self._untold: set[str] = set()
        self._task: asyncio.Task[None] | None = None
        self._flowing = asyncio.Event()

    @property
    def holds_open(self) -> bool:
        return bool(self.uris) or not self._lazy

    def _own(self) -> OwnExchange:
        return OwnExchange(self._session.caller, self._session.client)

    def resume(self) -> None:
        if (self._task is None or self._task.done()) and (self.holds_open or self._session.is_open):
            own = self._own()
            self._task, self._flowing = spawn(self._keep_listening(own)), own.notified

    async def start(self) -> None:
        self.resume()
        if self._task:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(CONFIRMATION_SECONDS):
                    await self._flowing.wait()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _keep_listening(self, own: OwnExchange) -> None:
        backoff = Backoff(self._clock.now)
        while self.holds_open or self._session.is_open:
            try:
                connection = await self._session.run(self._caught_up, safe=True)
                own.caller = self._session.caller
                await connection.listen(self.uris, own)
            except Exception as error:
                if isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND:
                    return
                log.debug("Listening to a backend failed: %r", error)
            finally:
                own.notified.set()
            await self._clock.sleep(backoff.fail())

    async def subscribe(self, uri: str, *, insist: bool) -> None:
        """With `insist`, a backend that gives no answer is asked again until it does."""
        try:
            anew = await self._tell("resources/subscribe", uri)
        except (BackendError, Overloaded):
            if not insist:
                raise
            anew = True
            self._untold.add(uri)
        if uri not in self.uris:
            self.uris.add(uri)
            await (self._listen_anew() if anew else self.start())

    async def unsubscribe(self, uri: str) -> None:
        if uri in self.uris:
            self.uris.remove(uri)
            if await self._tell("resources/unsubscribe", uri):
                await self._listen_anew()

    async def _tell(self, method: str, uri: str) -> bool:
        """Tell a legacy server, and give whether the server is modern and so was not told."""

        async def send(connection: Connection, deadline: Deadline) -> bool:
            if not connection.modern:
                await connection.request(method, {"uri": uri}, self._own(), deadline)
            return connection.modern

        return await self._session.run(send, safe=True)

    async def _listen_anew(self) -> None:
        """A listen request's filter is fixed. The old request ends only once the new one is confirmed."""
        old, self._task = self._task, None
        try:
            await self.start()
        finally:
            if old:
                old.cancel()

    async def replay(self, connection: Connection) -> None:
        self._untold = set(self.uris)
        await self._catch_up(connection)

    async def _catch_up(self, connection: Connection) -> None:
        for uri in () if connection.modern else self._untold & self.uris:
            with contextlib.suppress(RpcError):
                await connection.request("resources/subscribe", {"uri": uri}, self._own())
            self._untold.discard(uri)

    async def _caught_up(self, connection: Connection, deadline: Deadline) -> Connection:
        await self._catch_up(connection)
        return connection
