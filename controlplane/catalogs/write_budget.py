"""Bounds what each backend can make the store hold by changing its own definitions.

Every change stores a new catalog, and the old one stays for up to two hours, or longer in etcd's history.
So each backend has a token bucket of bytes. A change is always stored whole; the backend then waits until
the bucket is out of debt before it is read again.
"""

import time
from collections.abc import Callable

# What a backend may write at once: some hundreds of changes to a small server, or a dozen to 2,000 tools.
BURST_BYTES = 2 * 1024 * 1024
BYTES_PER_SECOND = 1024 * 1024 / 3600
# The root, the manifest and the shard that every change writes beside its own blobs.
OVERHEAD_BYTES = 8 * 1024
# A very large document that changed once must not go unread for hours.
MAX_PAUSE_SECONDS = 900


class WriteBudget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By backend, the time at which its bucket is full again.
        self._full_at: dict[str, float] = {}

    def spend(self, backend: str, size: int) -> None:
        now = self._clock()
        self._full_at = {name: at for name, at in self._full_at.items() if at > now}
        full_at = self._full_at.get(backend, now) + (size + OVERHEAD_BYTES) / BYTES_PER_SECOND
        self._full_at[backend] = min(full_at, now + BURST_BYTES / BYTES_PER_SECOND + MAX_PAUSE_SECONDS)

    def pause(self, backend: str) -> float:
        """The seconds until the backend may be read again."""
        now = self._clock()
        return max(self._full_at.get(backend, now) - BURST_BYTES / BYTES_PER_SECOND - now, 0)
