"""Bounds the calls that one backend may hold, so that a frozen one cannot fill the worker."""

import asyncio
import contextlib
from collections.abc import Iterator

from dataplane.backends.clock import SYSTEM_CLOCK, Clock
from dataplane.backends.transport.deadline import DEFAULT_TIMEOUT, seconds
from dataplane.errors import Overloaded
from toolway.v1.backend_pb2 import Backend

# Each call in flight holds a connection. Envoy allows a cluster 1,024 and as many waiting.
DEFAULT_MAX_CALLS = 256
# Each waiting call holds its request in memory. Past this, calls are refused at once.
DEFAULT_MAX_QUEUE = 1024
RETRY_AFTER_SECONDS = 1.0


class Slots:
    """A semaphore that serves in order of arrival, and whose size can change while slots are taken."""

    def __init__(self, clock: Clock) -> None:
        # `free` is negative while more slots are taken than there should be.
        self.size = self.free = 0
        self._clock = clock
        self._queue: dict[asyncio.Future[None], None] = {}

    def resize(self, size: int) -> None:
        self.free += size - self.size
        self.size = size
        while self._queue and self.free > 0:
            self.free -= 1
            self.release()

    async def acquire(self, patience: float) -> None:
        """Raises TimeoutError if no slot comes free within `patience` seconds."""
        if self.free > 0:
            self.free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = None
        try:
            async with self._clock.timeout(patience):
                await turn
        except BaseException:
            self._queue.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._queue and self.free >= 0:
            turn = next(iter(self._queue))
            del self._queue[turn]
            if not turn.done():
                turn.set_result(None)
                return
        self.free += 1


class ConcurrencyLimit(Slots):
    """`async with limit:` takes a slot for one call, which waits at most the backend's `timeout`."""

    def __init__(self, config: Backend, clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__(clock)
        self._name = config.name
        self.set_limits(config)

    def set_limits(self, config: Backend) -> None:
        self._max_queue = config.max_queue or DEFAULT_MAX_QUEUE
        self._patience = seconds(config.timeout, DEFAULT_TIMEOUT)
        self.resize(config.max_calls or DEFAULT_MAX_CALLS)

    async def __aenter__(self) -> None:
        if self.free > 0:
            self.free -= 1
            return None
        if len(self._queue) < self._max_queue:
            with contextlib.suppress(TimeoutError):
                return await self.acquire(self._patience)
        raise Overloaded(f"The backend {self._name} has too many calls waiting", RETRY_AFTER_SECONDS)

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self.release()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Give up a slot for a while. It is taken back at once, even if that is one too many for now."""
        self.release()
        try:
            yield
        finally:
            self.free -= 1
