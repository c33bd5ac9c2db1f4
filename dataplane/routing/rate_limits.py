"""Rate limits and concurrency caps.

Workers count on their own, so that no call waits for another process. With `across: cluster` each of
N workers has an Nth of the allowance; with `across: worker` each has all of it. One worker often serves
all of a caller's calls, so an allowance that is a caller's own is not split unless the limit says so.

A rate is a token bucket, kept as one number: the time at which the bucket will be full again.
"""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial

from dataplane.errors import Overloaded
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.policy.patterns import Patterns, Target
from toolway.policy.rates import parse_rate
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

# This worker's place among all workers, and their number.
Shard = tuple[int, int]
ALONE = 0, 1
# By backend and tool: each limit that covers it, and the tool's part of the key that it counts under.
_Covering = dict[tuple[str, str], list[tuple["_Meter", str]]]
_Named = tuple[tuple[str, ...], _Covering]


class _Meter:
    """One limit, and what has been used of it."""

    def __init__(self, limit: Limit, earlier: "_Meter | None") -> None:
        self.limit, self.name = limit, limit.name
        self.tools = Patterns(limit.tools or ["*"], loose=True)
        self.by_caller, self.by_tool = limit.per in ("", "caller", "caller-and-tool"), "tool" in limit.per
        self.split = limit.across == "cluster" if limit.across else not self.by_caller
        self.full_at: dict[str, float] = {}
        self.in_flight: dict[str, int] = {}
        self.sweep_at = SWEEP_BUCKETS
        self.shard, self.slots = (0, 0), 0
        self.interval = self.tolerance = 0.0
        if earlier and earlier.limit.per == limit.per:
            self.in_flight = earlier.in_flight
            if (earlier.limit.rate, earlier.limit.burst) == (limit.rate, limit.burst):
                self.full_at = earlier.full_at

    def share(self, shard: Shard) -> None:
        """The first workers take the slots that are left over. Each has room for at least one call."""
        self.shard, limit = shard, self.limit
        place, shares = shard if self.split else ALONE
        self.slots = limit.concurrency and max(1, (limit.concurrency + shares - 1 - place) // shares)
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
        shard: Callable[[], Shard] = lambda: ALONE,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._find_shard, self._clock = snapshot.limits, shard, clock
        earlier = previous._meters if previous else {}
        self._meters: dict[str, _Meter] = {name: m for name, m in earlier.items() if name in self._limits}
        # Callers whom the same limits name share what is remembered, so many cost little more than one.
        self._by_names: dict[tuple[str, ...], _Named] = {}
        self._by_caller: dict[Caller, _Named] = {}
        self._personal = any(limit.subjects for limit in self._limits.values())
        self._everyones: _Named = tuple(sorted(self._limits)), {}
        self._remembered = 0
        self._shard: Shard = ALONE
        self._recount = -math.inf

    def admit(self, caller: Caller, tool: Tool) -> Callable[[], None] | None:
        """Count one call, or raise Overloaded and count nothing. Call what it gives when the call ends."""
        if not self._limits:
            return None
        names, covering = (
            (self._by_caller.get(caller) or self._name(caller)) if self._personal else self._everyones
        )
        meters = covering.get((tool.backend, tool.name))
        if meters is None:
            meters = covering[tool.backend, tool.name] = self._cover(names, tool)
        if not meters:
            return None
        now = self._clock()
        if now >= self._recount:
            self._shard, self._recount = self._find_shard(), now + COUNT_SECONDS
        longest, tightest = 0.0, ""
        for meter, part in meters:
            key = part + caller.subject if meter.by_caller else part
            if meter.shard != self._shard:
                meter.share(self._shard)
            if meter.interval and (wait := meter.full_at.get(key, now) - meter.tolerance - now) > longest:
                longest, tightest = wait, f"{meter.name} ({meter.limit.rate})"
            if meter.slots and meter.in_flight.get(key, 0) >= meter.slots and longest < BUSY_RETRY_SECONDS:
                longest, tightest = BUSY_RETRY_SECONDS, f"{meter.name} ({meter.limit.concurrency} at a time)"
        if tightest:
            seconds = math.ceil(longest * 10) / 10
            raise Overloaded(f"The limit {tightest} is reached.", seconds)
        taken = []
        for meter, part in meters:
            key = part + caller.subject if meter.by_caller else part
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

    def _name(self, caller: Caller) -> _Named:
        found = {name for subject in ("", *caller.subjects()) for name in self._by_subject.get(subject, ())}
        names = tuple(sorted(found))
        named = self._by_names.get(names) or remember(self._by_names, names, (names, {}), MAX_REMEMBERED)
        return remember(self._by_caller, caller, named, MAX_REMEMBERED)

    def _cover(self, names: tuple[str, ...], tool: Tool) -> list[tuple[_Meter, str]]:
        self._remembered += 1
        if self._remembered > MAX_REMEMBERED:
            self._remembered = 0
            for _, covering in (self._everyones, *self._by_names.values()):
                covering.clear()
        meters = []
        for name in names:
            meter = self._meters.get(name)
            if meter is None or meter.limit is not self._limits[name]:
                meter = self._meters[name] = _Meter(self._limits[name], meter)
            if meter.tools.match(Target.of(tool)):
                meters.append((meter, f"{tool.backend}__{tool.name} " if meter.by_tool else ""))
        return meters


def _release(taken: list[tuple[dict[str, int], str]]) -> None:
    for in_flight, key in taken:
        if in_flight[key] > 1:
            in_flight[key] -= 1
        else:
            del in_flight[key]
