"""Shares a backend's child processes among callers, and spaces out the starts of one that keeps failing.

Many clients never end a session, so at the limit an idle child gives way to a caller who waits. It is one
that was abandoned, or else one of the caller who has the most. A caller who has a child never takes another
from somebody who has about as few.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from dataplane.backends.clock import Clock, Timer
from dataplane.backends.mcp.connections.stdio import StdioConnection
from dataplane.backends.transport.deadline import DEFAULT_TIMEOUT, Deadline, seconds
from dataplane.errors import BackendError, Overloaded
from dataplane.fairness.slots import Slots
from toolway.backoff import Backoff
from toolway.identity import Caller
from toolway.v1.backend_pb2 import Backend

# Protects the host's memory: a Node or Python server takes 50 to 100 MB.
DEFAULT_MAX_PROCESSES = 32
# A child unused for this long gives way to anyone.
ABANDONED_SECONDS = 60.0
# No child gives way sooner after a call, so that a caller's next step finds what the last one left.
GRACE_SECONDS = 1.0
# How often the pool looks for an idle child while callers wait.
LOOK_SECONDS = 0.1
RETRY_AFTER_SECONDS = 5.0
# A call waits out a pause this short, and is refused during a longer one.
MAX_PAUSE_SECONDS = 2.0


class Tenant(Protocol):
    caller: Caller | None

    @property
    def idle_since(self) -> float | None: ...

    def evict(self) -> None: ...


class ProcessPool:
    def __init__(self, config: Backend, clock: Clock) -> None:
        self._name, self._clock = config.name, clock
        self._places = Slots()
        self._tenants: dict[StdioConnection, tuple[Tenant, str]] = {}
        self._evicted: set[StdioConnection] = set()
        self._timer: Timer | None = None
        self.latest: StdioConnection | None = None
        self.set_limits(config)

    def set_limits(self, config: Backend) -> None:
        """A lower `max_processes` ends no child. It holds back new ones until enough have ended."""
        self._places.resize(config.max_processes or DEFAULT_MAX_PROCESSES)
        self._patience = seconds(config.timeout, DEFAULT_TIMEOUT) / 2

    async def wait_out(self, backoff: Backoff, cause: BackendError) -> None:
        pause = backoff.remaining()
        if pause > MAX_PAUSE_SECONDS:
            message = f"{cause}. It keeps failing, and is started again in {pause:.0f} s"
            raise BackendError(message, sent=False, kind=cause.kind)
        if pause:
            await self._clock.sleep(pause)

    async def start(
        self, tenant: Tenant, new: Callable[[], StdioConnection], deadline: Deadline
    ) -> StdioConnection:
        subject = tenant.caller.subject if tenant.caller else ""
        if not self._places.take(subject):
            with deadline.paused():
                await self._wait_for_place(subject)
        connection = self.latest = new()
        self._tenants[connection] = tenant, subject
        connection.life.add_done_callback(lambda _: self._free(connection))
        return connection

    async def _wait_for_place(self, subject: str) -> None:
        """A caller waits for as long as the queue moves."""
        places = self._places
        turn = places.join(subject)
        try:
            self._look_soon(0)
            while not turn.done():
                served = places.served
                with contextlib.suppress(TimeoutError):
                    async with self._clock.timeout(self._patience):
                        await asyncio.shield(turn)
                if places.served == served:
                    message = (
                        f"All {places.size} processes of the backend {self._name} are in use (max_processes)"
                    )
                    raise Overloaded(message, RETRY_AFTER_SECONDS)
        except BaseException:
            places.leave(subject, turn)
            raise

    def _look_soon(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = self._clock.call_later(seconds, self._make_room)

    def _make_room(self) -> None:
        self._timer, now = None, self._clock.now()
        staying = {
            connection: tenancy
            for connection, tenancy in self._tenants.items()
            if not (connection.ended.is_set() or connection in self._evicted)
        }
        counts = Counter(subject for _, subject in staying.values())
        idle = {
            connection: now - since
            for connection, (tenant, _) in staying.items()
            if (since := tenant.idle_since) is not None and now - since >= GRACE_SECONDS
        }
        # The children that are ending already make room for the first in the queue.
        for held, subject in sorted(self._places.claims())[len(self._tenants) - len(staying) :]:
            choices = {
                connection: (unused >= ABANDONED_SECONDS, counts[owner], unused)
                for connection, unused in idle.items()
                if (owner := staying[connection][1]) == subject
                or unused >= ABANDONED_SECONDS
                or not held
                or counts[owner] > held + 1
            }
            if choices:
                chosen = max(choices, key=choices.__getitem__)
                tenant, owner = staying[chosen]
                del idle[chosen]
                counts[owner] -= 1
                self._evicted.add(chosen)
                tenant.evict()
        if self._places.waiting:
            self._look_soon(LOOK_SECONDS)

    def _free(self, connection: StdioConnection) -> None:
        self._evicted.discard(connection)
        self._places.release(self._tenants.pop(connection)[1])

    async def close(self) -> None:
        await asyncio.gather(*(connection.release(end_state=True) for connection in self._tenants))
