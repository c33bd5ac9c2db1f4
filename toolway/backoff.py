"""The pause before something that has failed is tried again."""

import random
from collections.abc import Callable
from time import monotonic

# The first pause grows up to the last, so that a crash loop costs little and a cure is soon noticed.
FIRST_SECONDS, LAST_SECONDS = 0.25, 10.0
# What ran this long before it failed was no part of a loop.
STABLE_SECONDS = 30.0


class Backoff:
    """Pauses grow by `factor`. Each is cut by up to a fifth, so that those who failed together spread out."""

    def __init__(
        self,
        clock: Callable[[], float] = monotonic,
        first: float = FIRST_SECONDS,
        last: float = LAST_SECONDS,
        factor: float = 2,
    ) -> None:
        self._clock, self._first, self._last, self._factor = clock, first, last, factor
        self.reset()

    def reset(self) -> None:
        self._pause = self._until = 0.0

    def next_pause(self) -> float:
        """For a loop that waits out each pause, and calls `reset` when it succeeds."""
        self._pause = min(max(self._pause * self._factor, self._first), self._last)
        return self._pause * random.uniform(0.8, 1)

    def fail(self) -> float:
        """Count a failure and give the pause that follows it.

        A failure within a pause adds nothing, and one after a stable run starts over.
        """
        now = self._clock()
        if now >= self._until:
            if now - self._until > STABLE_SECONDS:
                self.reset()
            self._until = now + self.next_pause()
        return self._until - now

    def remaining(self) -> float:
        return max(self._until - self._clock(), 0.0)
