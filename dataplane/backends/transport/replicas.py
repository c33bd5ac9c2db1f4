"""Chooses among a backend's replicas, ejects those that fail, and retries where that is safe.

An ejected replica is probed in the background until it answers. While every replica is ejected,
calls still go to them, since trying costs less than refusing a call that would have worked.
"""

import asyncio
import contextlib
import hashlib
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from time import monotonic, time
from typing import TypeVar

from dataplane.backends.transport.errors import TimedOut, Unreachable

T = TypeVar("T")

# Failures in a row that eject a replica which still takes connections. A failure to connect does at once.
EJECT_AFTER = 3
# Probes start at the first interval, which doubles up to the last.
FIRST_PROBE_SECONDS, LAST_PROBE_SECONDS = 0.25, 5.0
PROBE_TIMEOUT_SECONDS = 5.0
# Retries may add a fifth to the load on failing replicas, as in Linkerd, beside a trickle for quiet
# backends. The reserve covers the calls in flight when a replica dies.
RETRIES_PER_CALL, RETRIES_PER_SECOND, RETRY_RESERVE = 0.2, 10.0, 256.0


class Replica:
    __slots__ = ("down", "ejected", "failures", "load", "url")

    def __init__(self, url: str) -> None:
        self.url = url
        self.load = self.failures = 0
        self.ejected = False
        # It did not answer its last probe either, so it is more than a few slow calls.
        self.down = False


class Replicas:
    """`probe` is `HttpClient.probe`. Without it, only a call that succeeds brings a replica back."""

    def __init__(self, urls: Iterable[str], probe: Callable[[str], Awaitable[bool]] | None = None) -> None:
        self.by_url = {url: Replica(url) for url in urls}
        self.all = list(self.by_url.values())
        self.probe = probe
        self.last_error, self.error_time = "", 0.0
        self._probes: dict[Replica, asyncio.Task[None]] = {}
        self._turn = 0
        self._budget, self._refilled = RETRY_RESERVE, monotonic()

    @property
    def healthy(self) -> int:
        return sum(not replica.ejected for replica in self.all)

    def pick(self, key: str | None = None, avoid: Sequence[Replica] = ()) -> Replica:
        """The least loaded replica or, for a `key`, the same one on every worker."""
        if len(self.all) == 1:
            return self.all[0]
        untried = [replica for replica in self.all if replica not in avoid] or self.all
        choices = [replica for replica in untried if not replica.ejected] or untried
        if key is not None:
            return max(choices, key=lambda replica: hashlib.blake2b(f"{key} {replica.url}".encode()).digest())
        self._turn = turn = (self._turn + 1) % len(choices)
        return min(choices[turn:] + choices[:turn], key=lambda replica: replica.load)

    async def call(
        self,
        attempt: Callable[[Replica], Awaitable[T]],
        *,
        safe: bool,
        key: str | None = None,
        only: Replica | None = None,
        unwell: Callable[[T], bool] | None = None,
    ) -> T:
        """Run `attempt` on a replica, and again if that is `Unreachable` and no harm can come of it.

        `safe` says that the request may run twice. `unwell` tells a result that blames the replica,
        such as a 503; the last such result is returned. Put the `Deadline` inside `attempt`.
        """
        self._budget += RETRIES_PER_CALL
        tried: tuple[Replica, ...] = ()
        while True:
            replica = only or self.pick(key, tried)
            tried += (replica,)
            replica.load += 1
            try:
                result = await attempt(replica)
            except Unreachable as error:
                self.failed(replica, str(error), at_once=not error.sent)
                # A kept connection may just have broken, so a safe request gets one more try on a new one.
                again = error.sent and len(tried) == 1 and not isinstance(error, TimedOut)
                others = not only and len(tried) < len(self.all)
                if (error.sent and not safe) or not (again or others) or not self._may_retry():
                    raise
                continue
            finally:
                replica.load -= 1
            if unwell and unwell(result):
                self.failed(replica, "The backend answers that it is unavailable")
                if safe and not only and len(tried) < len(self.all) and self._may_retry():
                    continue
            elif replica.failures:
                replica.failures, replica.ejected, replica.down = 0, False, False
            return result

    def note(self, error: str) -> None:
        """For `toolway status`. It counts against no replica."""
        self.last_error, self.error_time = error, time()

    def failed(self, replica: Replica, reason: str, *, at_once: bool = False) -> None:
        self.note(reason)
        replica.failures += not replica.ejected
        if at_once or replica.failures >= EJECT_AFTER:
            replica.ejected = True
            if self.probe and replica not in self._probes:
                self._probes[replica] = asyncio.create_task(self._probe_back(replica, self.probe))

    def _may_retry(self) -> bool:
        now = monotonic()
        self._budget = min(RETRY_RESERVE, self._budget + (now - self._refilled) * RETRIES_PER_SECOND)
        self._refilled = now
        if self._budget < 1:
            return False
        self._budget -= 1
        return True

    async def _probe_back(self, replica: Replica, probe: Callable[[str], Awaitable[bool]]) -> None:
        # A replica that answers probes but fails calls keeps its count, and so stays out longer each time.
        pause = FIRST_PROBE_SECONDS * 2 ** min(max(replica.failures - EJECT_AFTER, 0), 8)
        try:
            while replica.ejected:
                pause = min(pause, LAST_PROBE_SECONDS)
                await asyncio.sleep(pause * random.uniform(0.8, 1.2))
                pause *= 2
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                        if replica.ejected and await probe(replica.url):
                            replica.ejected = False
                replica.down = replica.ejected
        finally:
            del self._probes[replica]

    def close(self) -> None:
        self.probe = None
        for task in self._probes.values():
            task.cancel()
