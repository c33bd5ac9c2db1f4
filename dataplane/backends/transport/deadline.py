"""A backend's `timeout` and `max_timeout`, without a timer for each call.

    with Deadline(timeouts) as deadline:   # raises TimedOut
        ...
        deadline.extend()                  # on progress

One timer per backend looks over the calls in flight, and cancels the tasks of the late ones.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from time import monotonic
from types import TracebackType
from typing import Self

from google.protobuf.duration_pb2 import Duration

from dataplane.backends.transport.errors import TimedOut
from toolway.v1.backend_pb2 import Backend

# Frees the slots that a frozen backend holds. The official clients give up after as long.
DEFAULT_TIMEOUT = 60.0
# Ends a call that reports progress for ever.
DEFAULT_MAX_TIMEOUT = 3600.0
# A call ends late by at most two ticks. A tick is a twentieth of the timeout, and at most this.
MAX_TICK_SECONDS = 0.25


def seconds(duration: Duration, default: float) -> float:
    return duration.ToNanoseconds() / 1e9 or default


class Timeouts:
    def __init__(self, config: Backend) -> None:
        self.silence = seconds(config.timeout, DEFAULT_TIMEOUT)
        self.total = seconds(config.max_timeout, max(DEFAULT_MAX_TIMEOUT, self.silence))
        self._running: set[Deadline] = set()
        self._ticked = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def _schedule(self) -> None:
        tick = min(self.silence / 20, self.total / 20, MAX_TICK_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(tick, self._tick)

    def _tick(self) -> None:
        last, now = self._ticked, monotonic()
        self._ticked = now
        for deadline in list(self._running):
            if now - deadline._started >= self.total:
                deadline._expire(f"The backend did not finish within {self.total:g} s (max_timeout)")
            # By the last tick's time: what arrived while the worker itself was stalled has been read since.
            elif last - deadline._heard >= self.silence and not deadline._pauses:
                deadline._expire(f"The backend did not answer within {self.silence:g} s (timeout)")
        self._timer = None
        if self._running:
            self._schedule()


class Deadline:
    __slots__ = ("_heard", "_pauses", "_reason", "_started", "_task", "_timeouts")

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._task = asyncio.current_task()
        self._started = self._heard = monotonic()
        self._reason = ""
        self._pauses = 0

    def extend(self) -> None:
        self._heard = monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While the backend waits for an answer from the caller, its silence is no fault."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.extend()

    def _expire(self, reason: str) -> None:
        assert self._task
        self._timeouts._running.discard(self)
        self._reason = reason
        self._task.cancel()

    def __enter__(self) -> Self:
        self._timeouts._running.add(self)
        if self._timeouts._timer is None:
            self._timeouts._schedule()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timeouts._running.discard(self)
        # A cancellation from elsewhere that arrives at the same time takes precedence.
        if self._reason and self._task and not self._task.uncancel() and kind is asyncio.CancelledError:
            raise TimedOut(self._reason) from None
