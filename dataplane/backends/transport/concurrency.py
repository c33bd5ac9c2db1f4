"""Bounds the calls that one backend may hold, so that a frozen one cannot fill the worker."""

from dataplane.backends.clock import SYSTEM_CLOCK, Clock
from dataplane.backends.transport.deadline import DEFAULT_TIMEOUT, seconds
from dataplane.errors import Overloaded
from dataplane.fairness.slots import Slots
from toolway.v1.backend_pb2 import Backend

# Each call in flight holds a connection. Envoy allows a cluster 1,024 and as many waiting.
DEFAULT_MAX_CALLS = 256
# Each waiting call holds its request in memory. Past this, the caller with the most waiting is refused.
DEFAULT_MAX_QUEUE = 1024
RETRY_AFTER_SECONDS = 1.0


class ConcurrencyLimit(Slots):
    """A backend's slots for calls. A call waits for one at most the backend's `timeout`."""

    def __init__(self, config: Backend, clock: Clock = SYSTEM_CLOCK) -> None:
        super().__init__()
        self._name, self._clock = config.name, clock
        self.set_limits(config)

    def set_limits(self, config: Backend) -> None:
        self._max_queue = config.max_queue or DEFAULT_MAX_QUEUE
        self._patience = seconds(config.timeout, DEFAULT_TIMEOUT)
        self.resize(config.max_calls or DEFAULT_MAX_CALLS)

    async def acquire(self, subject: str) -> None:
        """Take a slot, which the caller must `release`, or raise `Overloaded`."""
        if self.take(subject):
            return
        if self.waiting < self._max_queue or self.push_out(subject):
            turn = self.join(subject)
            try:
                async with self._clock.timeout(self._patience):
                    if await turn:
                        return
            except BaseException as error:
                self.leave(subject, turn)
                if not isinstance(error, TimeoutError):
                    raise
        raise Overloaded(f"The backend {self._name} has too many calls waiting", RETRY_AFTER_SECONDS)
