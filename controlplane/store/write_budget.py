"""Bounds how fast each backend, caller or site can make the store grow.

What a write replaces stays for a while: an old catalog for up to two hours, and any value in etcd's history
until that is compacted. So each writer has a token bucket of bytes. A write is always stored whole, and its
writer then waits until the bucket is out of debt.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from controlplane.errors import Exhausted

# One very large write, such as a document that changed once, must not stop its writer for hours.
MAX_PAUSE_SECONDS = 900


class Allowance(NamedTuple):
    """In bytes. `overhead` is what each write costs beside its value."""

    burst: int
    per_hour: int
    overhead: int


# For a backend that changes its definitions: some hundreds of changes to a small server at once, or a dozen
# to 2,000 tools. Each also writes the root, the manifest and a shard.
CATALOGS = Allowance(burst=2 << 20, per_hour=1 << 20, overhead=8 << 10)
# For one kind of record of a caller or a site: some dozens of writes a second, and an eighth of the 2 GiB
# that etcd holds unless told otherwise.
RECORDS = Allowance(burst=32 << 20, per_hour=256 << 20, overhead=512)


class WriteBudget:
    def __init__(self, allowance: Allowance, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._overhead = clock, allowance.overhead
        self._per_second = allowance.per_hour / 3600
        self._burst_seconds = allowance.burst / self._per_second
        # By writer, the time at which its bucket is full again.
        self._full_at: dict[str, float] = {}
        self._next_sweep = 0.0

    def spend(self, writer: str, size: int) -> None:
        now = self._clock()
        if now >= self._next_sweep:
            self._full_at = {name: at for name, at in self._full_at.items() if at > now}
            self._next_sweep = now + MAX_PAUSE_SECONDS
        full_at = max(self._full_at.get(writer, now), now) + (size + self._overhead) / self._per_second
        self._full_at[writer] = min(full_at, now + self._burst_seconds + MAX_PAUSE_SECONDS)

    def pause(self, writer: str) -> float:
        """The seconds until it may write again."""
        now = self._clock()
        return max(self._full_at.get(writer, now) - self._burst_seconds - now, 0)

    def check(self, writer: str) -> None:
        if pause := self.pause(writer):
            raise Exhausted(f"{writer} writes too much. It may write again in {math.ceil(pause)} s.")

    def charge(self, writer: str, size: int) -> None:
        """Raises Exhausted if the writer is in debt."""
        self.check(writer)
        self.spend(writer, size)
