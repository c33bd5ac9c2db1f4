"""A clock for the backend side that moves only when a test moves it."""

import asyncio
import contextlib
from dataclasses import dataclass

from dataplane.backends.clock import Clock
from tests.support.servers.raw_http import until


@dataclass(eq=False)
class _Timer:
    due: float
    callback: object
    pending: list

    def cancel(self):
        if self in self.pending:
            self.pending.remove(self)


class ManualClock(Clock):
    def __init__(self):
        self._time, self._timers = 1000.0, []

    def now(self):
        return self._time

    def call_later(self, seconds, callback):
        self._timers.append(_Timer(self._time + seconds, callback, self._timers))
        return self._timers[-1]

    async def sleep(self, seconds):
        due = asyncio.Event()
        self.call_later(seconds, due.set)
        await due.wait()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds):
        async with asyncio.timeout(None) as limit:
            timer = seconds is not None and self.call_later(seconds, lambda: limit.reschedule(0))
            try:
                yield
            finally:
                if timer:
                    timer.cancel()

    async def advance(self, seconds):
        """Fire each timer that falls due, in order, and let the tasks that it wakes run."""
        end = self._time + seconds
        while True:
            for _ in range(10):
                await asyncio.sleep(0)
            timer = min(self._timers, key=lambda timer: timer.due, default=None)
            if timer is None or timer.due > end:
                break
            self._time = max(self._time, timer.due)
            timer.cancel()
            timer.callback()
        self._time = end

    def stall(self, seconds):
        """Let time pass while no timer fires, as it does in a worker that is busy."""
        self._time += seconds

    async def wait_out(self, seconds):
        """Wait until something starts a wait of this length, and then end that wait."""
        await until(lambda: any(timer.due == self._time + seconds for timer in self._timers))
        await self.advance(seconds)
