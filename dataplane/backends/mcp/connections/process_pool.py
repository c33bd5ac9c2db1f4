"""Bounds the child processes of one backend, and spaces out the starts of one that keeps failing."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from dataplane.backends.clock import Clock
from dataplane.backends.mcp.connections.stdio import StdioConnection
from dataplane.backends.transport.concurrency import Slots
from dataplane.backends.transport.deadline import DEFAULT_TIMEOUT, seconds
from dataplane.errors import BackendError, Overloaded
from toolway.backoff import Backoff
from toolway.v1.backend_pb2 import Backend

# Protects the host's memory: a Node or Python server takes 50 to 100 MB.
DEFAULT_MAX_PROCESSES = 32
# At the limit, a child unused for this long gives way to a new caller. Many clients never end a session.
EVICTABLE_SECONDS = 60.0
# How long a caller waits for a place that only the end of another's session can free.
PLACE_SECONDS = 5.0
# A call waits out a pause this short, and is refused during a longer one.
MAX_PAUSE_SECONDS = 2.0


class Tenant(Protocol):
    @property
    def idle_since(self) -> float | None: ...

    def evict(self) -> None: ...


class ProcessPool:
    def __init__(self, config: Backend, clock: Clock) -> None:
        self._name, self._clock = config.name, clock
        self._places = Slots(clock)
        self._tenants: dict[StdioConnection, Tenant] = {}
        self.backoff = Backoff(clock.now)
        self.latest: StdioConnection | None = None
        self.set_limits(config)

    def set_limits(self, config: Backend) -> None:
        """A lower `max_processes` ends no child. It holds back new ones until enough have ended."""
        self._places.resize(config.max_processes or DEFAULT_MAX_PROCESSES)
        # The child has yet to start and answer within the same timeout.
        self._patience = seconds(config.timeout, DEFAULT_TIMEOUT) / 2
        if config.isolation != "call":
            self._patience = min(self._patience, PLACE_SECONDS)

    async def wait_out(self, backoff: Backoff, cause: BackendError) -> None:
        pause = backoff.remaining()
        if pause > MAX_PAUSE_SECONDS:
            message = f"{cause}. It keeps failing, and is started again in {pause:.0f} s"
            raise BackendError(message, sent=False, kind=cause.kind)
        if pause:
            await self._clock.sleep(pause)

    async def start(self, tenant: Tenant, new: Callable[[], StdioConnection]) -> StdioConnection:
        for _ in range(1 - self._places.free):
            self._evict_one()
        try:
            await self._places.acquire(self._patience)
        except TimeoutError:
            message = (
                f"All {self._places.size} processes of the backend {self._name} are in use (max_processes)"
            )
            raise Overloaded(message, PLACE_SECONDS) from None
        connection = self.latest = new()
        self._tenants[connection] = tenant
        connection.life.add_done_callback(lambda _: self._free(connection))
        return connection

    def _evict_one(self) -> None:
        idle = {
            since: tenant
            for connection, tenant in self._tenants.items()
            if not connection.ended.is_set() and (since := tenant.idle_since) is not None
        }
        if idle and self._clock.now() - min(idle) >= EVICTABLE_SECONDS:
            idle[min(idle)].evict()

    def _free(self, connection: StdioConnection) -> None:
        del self._tenants[connection]
        self._places.release()

    async def close(self) -> None:
        await asyncio.gather(*(connection.release(end_state=True) for connection in self._tenants))
