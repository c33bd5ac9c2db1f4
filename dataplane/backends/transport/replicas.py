"""Chooses among a backend's replicas, and keeps calls away from those that fail.

Each replica is in one `ReplicaState`, and only `TRANSITIONS` changes it. A replica that refuses a
connection, or fails several calls in a row, is ejected. A call that times out proves less, because the
tool may simply be slow. Its replica becomes suspect and goes on taking calls until a probe settles the
matter. Every replica that is not healthy is probed in the background until it answers.

While every replica is ejected, calls still go to them, since trying costs less than refusing a call
that would have worked.
"""

import asyncio
import enum
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from time import time

from dataplane.backends.clock import SYSTEM_CLOCK, Clock
from dataplane.backends.transport.errors import TimedOut, Unreachable
from dataplane.errors import BackendError
from toolway.backoff import Backoff
from toolway.v1.status_pb2 import ERROR_KIND_UNSPECIFIED

# Failures in a row that eject a replica which still takes connections. A failure to connect does at once.
EJECT_AFTER = 3
# The longest pause between two probes, and so the longest that a cured replica stays out.
LAST_PROBE_SECONDS = 5.0
# Retries may add a fifth to the load on failing replicas, as in Linkerd, beside a trickle for quiet
# backends. The reserve covers the calls in flight when a replica dies.
RETRIES_PER_CALL, RETRIES_PER_SECOND, RETRY_RESERVE = 0.2, 10.0, 256.0


class ReplicaState(enum.Enum):
    HEALTHY = enum.auto()
    # A call timed out. The replica still takes calls.
    SUSPECT = enum.auto()
    # It takes no new calls, but sessions that live on it stay.
    EJECTED = enum.auto()
    # It failed a probe while ejected, so sessions leave it too.
    DOWN = enum.auto()


class ReplicaEvent(enum.Enum):
    # It answered a call or a probe.
    ANSWERED = enum.auto()
    CALL_TIMED_OUT = enum.auto()
    # It refused a connection, or failed EJECT_AFTER calls in a row.
    CALLS_FAILED = enum.auto()
    PROBE_FAILED = enum.auto()


HEALTHY, SUSPECT, EJECTED, DOWN = ReplicaState
ANSWERED, CALL_TIMED_OUT, CALLS_FAILED, PROBE_FAILED = ReplicaEvent

# An event that a state does not list leaves the state as it is.
TRANSITIONS = {
    HEALTHY: {CALL_TIMED_OUT: SUSPECT, CALLS_FAILED: EJECTED},
    SUSPECT: {ANSWERED: HEALTHY, CALLS_FAILED: EJECTED, PROBE_FAILED: EJECTED},
    EJECTED: {ANSWERED: HEALTHY, PROBE_FAILED: DOWN},
    DOWN: {ANSWERED: HEALTHY},
}
_TAKES_CALLS = (HEALTHY, SUSPECT)


class Replica:
    __slots__ = ("backoff", "failures", "load", "state", "url")

    def __init__(self, url: str) -> None:
        self.url, self.state = url, HEALTHY
        # Its calls in flight, and those that it has failed since one last succeeded.
        self.load = self.failures = 0
        # Only a call resets it, so a replica that answers probes but fails calls stays out longer each time.
        self.backoff = Backoff(last=LAST_PROBE_SECONDS)

    def on(self, event: ReplicaEvent) -> None:
        self.state = TRANSITIONS[self.state].get(event, self.state)


class Replicas:
    """`probe` says whether a URL answers. Without it, only a call that succeeds brings a replica back."""

    def __init__(
        self,
        urls: Iterable[str],
        probe: Callable[[str], Awaitable[bool]] | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.by_url = {url: Replica(url) for url in urls}
        self.all = list(self.by_url.values())
        self.last_error, self.error_kind, self.error_time = "", ERROR_KIND_UNSPECIFIED, 0.0
        self._probe, self._clock = probe, clock
        self._probes: dict[Replica, asyncio.Task[None]] = {}
        self._turn = 0
        # The retries that may still be made. Each call adds RETRIES_PER_CALL.
        self.budget, self._refilled = RETRY_RESERVE, clock.now()

    @property
    def healthy(self) -> int:
        """How many replicas take calls."""
        return sum(replica.state in _TAKES_CALLS for replica in self.all)

    def pick(self, key: str | None = None, avoid: Sequence[Replica] = ()) -> Replica:
        """The least loaded replica or, for a `key`, the same one on every worker."""
        if len(self.all) == 1:
            return self.all[0]
        untried = [replica for replica in self.all if replica not in avoid] or self.all
        choices = [replica for replica in untried if replica.state in _TAKES_CALLS] or untried
        if key is not None:
            return max(choices, key=lambda replica: hashlib.blake2b(f"{key} {replica.url}".encode()).digest())
        self._turn = turn = (self._turn + 1) % len(choices)
        return min(choices[turn:] + choices[:turn], key=lambda replica: replica.load)

    def note(self, error: BackendError) -> None:
        """Keep an error for `toolway status`. It counts against no replica."""
        self.last_error, self.error_kind, self.error_time = str(error), error.kind, time()

    def succeeded(self, replica: Replica) -> None:
        replica.failures = 0
        replica.backoff.reset()
        replica.on(ANSWERED)

    def failed(self, replica: Replica, error: Unreachable) -> None:
        self.note(error)
        if replica.url not in self.by_url:
            # A child process has no other to take its place, and no URL to probe.
            return
        if isinstance(error, TimedOut):
            replica.on(CALL_TIMED_OUT)
        else:
            replica.failures += 1
            if replica.failures >= EJECT_AFTER or not error.sent:
                replica.on(CALLS_FAILED)
        if replica.state is not HEALTHY and self._probe and replica not in self._probes:
            self._probes[replica] = asyncio.create_task(self._keep_probing(replica, self._probe))

    def may_retry(self) -> bool:
        """Take one retry from the budget, if it has one."""
        now = self._clock.now()
        self.budget = min(RETRY_RESERVE, self.budget + (now - self._refilled) * RETRIES_PER_SECOND)
        self._refilled = now
        if self.budget < 1:
            return False
        self.budget -= 1
        return True

    async def _keep_probing(self, replica: Replica, probe: Callable[[str], Awaitable[bool]]) -> None:
        try:
            while replica.state is not HEALTHY:
                if replica.state is not SUSPECT:
                    await self._clock.sleep(replica.backoff.next_pause())
                if replica.state is not HEALTHY:
                    replica.on(ANSWERED if await probe(replica.url) else PROBE_FAILED)
        finally:
            del self._probes[replica]

    def close(self) -> None:
        self._probe = None
        for task in self._probes.values():
            task.cancel()
