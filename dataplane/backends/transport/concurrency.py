"""Bounds the calls that one backend may hold, so that a frozen one cannot fill the worker."""

import asyncio
import contextlib
from collections.abc import Iterator

from dataplane.backends.transport.deadline import DEFAULT_TIMEOUT, seconds
from dataplane.errors import Overloaded
from toolway.v1.backend_pb2 import Backend

# Each call in flight holds a connection. Envoy allows a cluster 1,024 and as many waiting.
DEFAULT_MAX_CALLS = 256
# Each waiting call holds its request in memory. Past this, calls are refused at once.
DEFAULT_MAX_QUEUE = 1024
RETRY_AFTER_SECONDS = 1.0


class ConcurrencyLimit:
    """`async with gate:` takes a slot, in order of arrival. A call waits at most the backend's `timeout`."""

    def __init__(self, config: Backend) -> None:
        self._name = config.name
        self._free = config.max_calls or DEFAULT_MAX_CALLS
        self._max_queue = config.max_queue or DEFAULT_MAX_QUEUE
        self._patience = seconds(config.timeout, DEFAULT_TIMEOUT)
        self._queue: dict[asyncio.Future[None], None] = {}

    async def __aenter__(self) -> None:
        if self._free > 0:
            self._free -= 1
            return
        if len(self._queue) >= self._max_queue:
            raise self._overloaded()
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = None
        try:
            async with asyncio.timeout(self._patience):
                await turn
        except BaseException as error:
            self._queue.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self._pass_on()
            if isinstance(error, TimeoutError):
                raise self._overloaded() from None
            raise

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self._pass_on()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Give up a slot for a while. It is taken back at once, even if that is one too many for now."""
        self._pass_on()
        try:
            yield
        finally:
            self._free -= 1

    def _pass_on(self) -> None:
        while self._queue and self._free >= 0:
            turn = next(iter(self._queue))
            del self._queue[turn]
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1

    def _overloaded(self) -> Overloaded:
        return Overloaded(f"The backend {self._name} has too many calls waiting", RETRY_AFTER_SECONDS)
