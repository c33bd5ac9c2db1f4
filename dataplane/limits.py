"""Rate limits and concurrency caps.

Workers count on their own, so that no call waits for another process. With `across: cluster` each of
N workers has an Nth of the allowance; with `across: worker` each has all of it.

A rate is a token bucket, kept as one number: the time at which the bucket will be full again.
"""

import math
import time
from collections.abc import Callable, Hashable
from functools import cached_property, partial

from dataplane.errors import Overloaded
from toolway.bounded import remember
from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.policy.patterns import Patterns, Target
from toolway.policy.rates import parse_rate
from toolway.snapshot import Snapshot
from toolway.v1.access_pb2 import Limit

# Bounds the memory of which limits cover which calls. What is dropped is worked out again.
MAX_REMEMBERED = 100_000
# Full buckets are forgotten once a limit has this many, and again whenever their number doubles.
SWEEP_BUCKETS = 4096
# How long a count of the workers is used.
COUNT_SECONDS = 0.5
# Nobody can know when a call will end, so this is the retry time for a concurrency cap.
BUSY_RETRY_SECONDS = 1.0
# Rounding must not cost the last call of a burst.
_SLACK = 1e-6


class _Meter:
    """One limit, and what has been used of it."""

    def __init__(self, limit: Limit, earlier: "_Meter | None") -> None:
        self.limit, self.name = limit, limit.name
        self.tools = Patterns(limit.tools or ["*"], loose=True)
        self.by_caller, self.by_tool = limit.per in ("", "caller", "caller-and-tool"), "tool" in limit.per
        self.full_at: dict[Hashable, float] = {}
        self.in_flight: dict[Hashable, int] = {}
        self.sweep_at = SWEEP_BUCKETS
        self.workers = self.slots = 0
        self.interval = self.tolerance = 0.0
        if earlier and earlier.limit.per == limit.per:
            self.in_flight = earlier.in_flight
            if (earlier.limit.rate, earlier.limit.burst) == (limit.rate, limit.burst):
                self.full_at = earlier.full_at

    def share_among(self, workers: int) -> None:
        """Every worker gets room for at least one call."""
        self.workers, limit = workers, self.limit
        shares = 1 if limit.across == "worker" else workers
        self.slots = limit.concurrency and max(1, limit.concurrency // shares)
        if limit.rate:
            calls, seconds = parse_rate(limit.rate)
            self.interval = seconds * shares / calls
            self.tolerance = (max(1, (limit.burst or calls) / shares) - 1) * self.interval + _SLACK

    def sweep(self, now: float) -> None:
        for key in [key for key, full_at in self.full_at.items() if full_at <= now]:
            del self.full_at[key]
        self.sweep_at = max(SWEEP_BUCKETS, 2 * len(self.full_at))


class Limits:
    """With `previous`, what has been used of a limit is carried over."""

    def __init__(
        self,
        snapshot: Snapshot,
        previous: "Limits | None" = None,
        workers: Callable[[], int] = lambda: 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._count, self._clock = snapshot.limits, workers, clock
        earlier = previous._meters if previous else {}
        self._meters: dict[str, _Meter] = {name: m for name, m in earlier.items() if name in self._limits}
        self._covering: dict[tuple[Caller, str, str], list[tuple[_Meter, Hashable]]] = {}
        self._workers, self._recount = 1, -math.inf

    def admit(self, caller: Caller, tool: Tool) -> Callable[[], None] | None:
        """Count one call, or raise Overloaded and count nothing. Call what it gives when the call ends."""
        if not self._limits:
            return None
        meters = self._covering.get((caller, tool.backend, tool.name))
        if meters is None:
            meters = self._cover(caller, tool)
        if not meters:
            return None
        now = self._clock()
        if now >= self._recount:
            self._workers, self._recount = max(1, self._count()), now + COUNT_SECONDS
        longest, tightest = 0.0, ""
        for meter, key in meters:
            if meter.workers != self._workers:
                meter.share_among(self._workers)
            if meter.interval and (wait := meter.full_at.get(key, now) - meter.tolerance - now) > longest:
                longest, tightest = wait, f"{meter.name} ({meter.limit.rate})"
            if meter.slots and meter.in_flight.get(key, 0) >= meter.slots and longest < BUSY_RETRY_SECONDS:
                longest, tightest = BUSY_RETRY_SECONDS, f"{meter.name} ({meter.limit.concurrency} at a time)"
        if tightest:
            seconds = math.ceil(longest * 10) / 10
            raise Overloaded(f"The limit {tightest} is reached. Try again in {seconds:g} s.", seconds)
        taken = []
        for meter, key in meters:
            if meter.interval:
                full_at = meter.full_at.get(key, now)
                meter.full_at[key] = (full_at if full_at > now else now) + meter.interval
                if len(meter.full_at) > meter.sweep_at:
                    meter.sweep(now)
            if meter.slots:
                meter.in_flight[key] = meter.in_flight.get(key, 0) + 1
                taken.append((meter.in_flight, key))
        return partial(_release, taken) if taken else None

    @cached_property
    def _by_subject(self) -> dict[str, list[str]]:
        """A limit without subjects is under the empty one."""
        index: dict[str, list[str]] = {}
        for name, limit in self._limits.items():
            for subject in limit.subjects or [""]:
                index.setdefault(subject, []).append(name)
        return index

    def _cover(self, caller: Caller, tool: Tool) -> list[tuple[_Meter, Hashable]]:
        meters: list[tuple[_Meter, Hashable]] = []
        names = {name for subject in ("", *caller.subjects()) for name in self._by_subject.get(subject, ())}
        for name in sorted(names):
            meter = self._meters.get(name)
            if meter is None or meter.limit is not self._limits[name]:
                meter = self._meters[name] = _Meter(self._limits[name], meter)
            if meter.tools.match(Target.of(tool)):
                tool_key = f"{tool.backend}__{tool.name}" if meter.by_tool else ""
                meters.append((meter, f"{tool_key} {caller.subject if meter.by_caller else ''}"))
        return remember(self._covering, (caller, tool.backend, tool.name), meters, MAX_REMEMBERED)


def _release(taken: list[tuple[dict[Hashable, int], Hashable]]) -> None:
    for in_flight, key in taken:
        if in_flight[key] > 1:
            in_flight[key] -= 1
        else:
            del in_flight[key]
