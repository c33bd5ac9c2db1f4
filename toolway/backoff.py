"""The pause before something that has failed is started again."""

import random
from collections.abc import Callable
from time import monotonic

# The first pause doubles up to the last, so that a crash loop costs little and a cure is soon noticed.
FIRST_SECONDS, LAST_SECONDS = 0.25, 10.0
# What ran this long before it failed was no part of a loop.
STABLE_SECONDS = 30.0


class Backoff:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self.reset()

    def reset(self) -> None:
        self._pause = self._until = 0.0

    def fail(self) -> float:
        """Count a failure and give the pause that follows it. One that falls within a pause adds nothing."""
        now = self._clock()
        if now >= self._until:
            stable = now - self._until > STABLE_SECONDS
            self._pause = FIRST_SECONDS if stable else min(max(self._pause * 2, FIRST_SECONDS), LAST_SECONDS)
            self._until = now + self._pause * random.uniform(0.8, 1)
        return self._until - now

    def remaining(self) -> float:
        return max(self._until - self._clock(), 0.0)
