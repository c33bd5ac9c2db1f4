"""A backend's `timeout` and `max_timeout`, without a timer for each call.

    deadline = Deadline(timeouts)   # `max_timeout` counts from here
    with deadline:                  # raises TimedOut; entered once for each attempt
        ...
        deadline.extend()           # on progress, `timeout` starts again

One timer per backend looks over the calls in flight, and cancels the tasks of the late ones.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from google.protobuf.duration_pb2 import Duration

from dataplane.backends.clock import SYSTEM_CLOCK, Clock, Timer
from dataplane.backends.transport.errors import TimedOut
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_MAX_TIMEOUT

# Frees the slots that a frozen backend holds. The official clients give up after as long.
DEFAULT_TIMEOUT = 60.0
# Ends a call that reports progress for ever.
DEFAULT_MAX_TIMEOUT = 3600.0
# A call ends late by at most two ticks. A tick is a twentieth of the timeout, and at most this.
MAX_TICK_SECONDS = 0.25


def seconds(duration: Duration, default: float) -> float:
    return duration.ToNanoseconds() / 1e9 or default


class Timeouts:
    def __init__(self, config: Backend, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock, self._now = clock, clock.now
        self._running: set[Deadline] = set()
        self._ticked = 0.0
        self._timer: Timer | None = None
        self.set_limits(config)

    def set_limits(self, config: Backend) -> None:
        """The calls in flight come under the new limits too."""
        self.silence = seconds(config.timeout, DEFAULT_TIMEOUT)
        self.total = seconds(config.max_timeout, max(DEFAULT_MAX_TIMEOUT, self.silence))

    def _schedule(self) -> None:
        tick = min(self.silence / 20, self.total / 20, MAX_TICK_SECONDS)
        self._timer = self._clock.call_later(tick, self._tick)

    def _tick(self) -> None:
        last, now = self._ticked, self._now()
        self._ticked = now
        for deadline in list(self._running):
            if now - deadline._started >= self.total:
                deadline._expire(self._too_long())
            # By the last tick's time: what arrived while the worker itself was stalled has been read since.
            elif last - deadline._heard >= self.silence and not deadline._pauses:
                deadline._expire(TimedOut(f"The backend did not answer within {self.silence:g} s (timeout)"))
        self._timer = None
        if self._running:
            self._schedule()

    def _too_long(self) -> TimedOut:
        message = f"The backend did not finish within {self.total:g} s (max_timeout)"
        return TimedOut(message, ERROR_KIND_MAX_TIMEOUT)


class Deadline:
    __slots__ = ("_error", "_heard", "_pauses", "_started", "_task", "_timeouts")

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._started = self._heard = timeouts._now()
        self._error: TimedOut | None = None
        self._pauses = 0

    @property
    def is_over(self) -> bool:
        return self._timeouts._now() - self._started >= self._timeouts.total

    def extend(self) -> None:
        self._heard = self._timeouts._now()

    def resume(self) -> None:
        """Get ready for another attempt or round, or raise TimedOut if no time is left for one."""
        if self.is_over:
            raise self._timeouts._too_long()
        self.extend()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While the backend waits for an answer from the caller, its silence is no fault."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.extend()

    def __enter__(self) -> Self:
        self._task = asyncio.current_task()
        self._timeouts._running.add(self)
        if self._timeouts._timer is None:
            self._timeouts._schedule()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timeouts._running.discard(self)
        if self._error:
            error, self._error = self._error, None
            # A cancellation from elsewhere that arrives at the same time takes precedence.
            if self._task and not self._task.uncancel() and kind is asyncio.CancelledError:
                raise error from None

    def _expire(self, error: TimedOut) -> None:
        assert self._task
        self._timeouts._running.discard(self)
        self._error = error
        self._task.cancel()
