"""Rate limits and concurrency caps.

The workers hold a rate together, as `buckets.py` describes. They count calls in flight on their own: each has
its part of a cap that callers share, and all of a caller's own, since one worker often serves all of a
caller's calls. A limit's `across` overrides both.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from dataplane.errors import Overloaded
from dataplane.routing.buckets import ONE_TOKEN, Bucket, Buckets, Lender
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.policy.patterns import Patterns, Target
from toolway.policy.rates import parse_rate
from toolway.v1.access_pb2 import Limit

# Bounds the memory of which limits cover which calls. What is dropped is worked out again.
MAX_REMEMBERED = 100_000
# How long a count of the workers is used.
COUNT_SECONDS = 0.5
# Nobody can know when a call will end, so this is the retry time for a concurrency cap.
BUSY_RETRY_SECONDS = 1.0


class Shard(NamedTuple):
    """This worker among the others."""

    place: int = 0
    workers: int = 1
    # One for each other worker that this one can reach, which are those with the same labels.
    lenders: Sequence[Lender] = ()


class PartSpent(Overloaded):
    """This worker's part of a rate is spent. After `borrowing`, the call may be admitted after all."""

    def __init__(self, message: str, retry_after: float, borrowing: list[asyncio.Task[None]]) -> None:
        super().__init__(message, retry_after)
        self.borrowing = borrowing


ALONE = Shard()
# By backend and tool: each limit that covers it, and the tool's part of the key that it counts under.
_Covering = dict[tuple[str, str], list[tuple["_Meter", str]]]
_Named = tuple[tuple[str, ...], _Covering]


class _Meter:
    """One limit, and what has been used of it."""

    def __init__(self, limit: Limit, earlier: "_Meter | None", clock: Callable[[], float]) -> None:
        self.limit, self.name = limit, limit.name
        self.tools = Patterns(limit.tools or ["*"], loose=True)
        self.by_caller, self.by_tool = limit.per in ("", "caller", "caller-and-tool"), "tool" in limit.per
        self.in_flight: dict[str, int] = {}
        self.shard: Shard | None = None
        self.slots = 0
        self.buckets: Buckets | None = None
        if limit.rate:
            calls, seconds = parse_rate(limit.rate)
            self.buckets = Buckets(limit.name, calls / seconds, limit.burst or calls, clock)
        if earlier and earlier.limit.per == limit.per:
            self.in_flight = earlier.in_flight
            if (earlier.limit.rate, earlier.limit.burst) == (limit.rate, limit.burst):
                self.buckets = earlier.buckets

    def share(self, shard: Shard) -> None:
        """The first workers take the slots that are left over. Each has room for at least one call."""
        self.shard, limit = shard, self.limit
        is_ceiling = limit.across == "cluster" if limit.across else not self.by_caller
        place, parts, _ = shard if is_ceiling else ALONE
        self.slots = limit.concurrency and max(1, (limit.concurrency + parts - 1 - place) // parts)
        if self.buckets:
            lenders = () if limit.across == "worker" else shard.lenders
            self.buckets.share(max(parts, len(lenders) + 1), lenders)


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
        now = self._now()
        longest, tightest, may_pass, borrowing = 0.0, "", True, []
        counted: list[tuple[_Meter, str, Bucket | None]] = []
        for meter, part in meters:
            key, buckets = part + caller.subject if meter.by_caller else part, meter.buckets
            if meter.shard is not self._shard:
                meter.share(self._shard)
            bucket = buckets.get(key, now) if buckets else None
            counted.append((meter, key, bucket))
            if buckets and bucket and bucket.tokens < ONE_TOKEN:
                if task := buckets.ask(key, bucket, now):
                    borrowing.append(task)
                may_pass &= task is not None
                if (wait := buckets.wait(bucket)) > longest:
                    longest, tightest = wait, f"{meter.name} ({meter.limit.rate})"
            if meter.slots and meter.in_flight.get(key, 0) >= meter.slots:
                may_pass = False
                if longest < BUSY_RETRY_SECONDS:
                    longest, tightest = (
                        BUSY_RETRY_SECONDS,
                        f"{meter.name} ({meter.limit.concurrency} at a time)",
                    )
        if tightest:
            message, seconds = f"The limit {tightest} is reached.", math.ceil(longest * 10) / 10
            raise PartSpent(message, seconds, borrowing) if may_pass else Overloaded(message, seconds)
        taken = []
        for meter, key, bucket in counted:
            if meter.buckets and bucket:
                meter.buckets.spend(key, bucket, now)
            if meter.slots:
                meter.in_flight[key] = meter.in_flight.get(key, 0) + 1
                taken.append((meter.in_flight, key))
        return partial(_release, taken) if taken else None

    def give_back(self, caller: Caller, tool: Tool) -> None:
        """Take a call that `admit` counted out of each rate again."""
        for meter, part in self._cover(self._name(caller)[0], tool):
            if meter.buckets:
                meter.buckets.give_back(part + caller.subject if meter.by_caller else part, self._clock())

    def lend(self, name: str, key: str, wanted: float, kept: float) -> float:
        """Give another worker tokens from this one's part of a limit."""
        if name not in self._limits:
            return 0
        self._now()
        meter = self._meter(name)
        if meter.shard is not self._shard:
            meter.share(self._shard)
        return meter.buckets.lend(key, wanted, kept) if meter.buckets else 0

    def _now(self) -> float:
        """The time. It also counts the workers, if that is due."""
        now = self._clock()
        if now >= self._recount:
            self._shard, self._recount = self._find_shard(), now + COUNT_SECONDS
        return now

    def _meter(self, name: str) -> _Meter:
        meter = self._meters.get(name)
        if meter is None or meter.limit is not self._limits[name]:
            meter = self._meters[name] = _Meter(self._limits[name], meter, self._clock)
        return meter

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
            meter = self._meter(name)
            if meter.tools.match(Target.of(tool)):
                meters.append((meter, f"{tool.backend}__{tool.name} " if meter.by_tool else ""))
        return meters


def _release(taken: list[tuple[dict[str, int], str]]) -> None:
    for in_flight, key in taken:
        if in_flight[key] > 1:
            in_flight[key] -= 1
        else:
            del in_flight[key]
