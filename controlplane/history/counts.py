"""Numbers of calls, and the summaries that are made of them.

A call has a key, such as its tool, and falls into a cell. A cell is one number whose bits hold, from the top,
the call's period, whether it failed, and the step of its duration. Counts by key and cell can be added up
across blocks and across control planes, which percentiles cannot.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from controlplane.history.blocks import GROUP_SEPARATOR, Array, Columns, Numbering, milliseconds
from controlplane.history.selection import Selection, backend_of
from toolway.v1.history_pb2 import CallCounts, PartQuery, SummarizeCallsResponse, Usage, UsageSeries

# The column behind each value of `by`.
COLUMNS = {"group": "groups", "subject": "subject", "backend": "name", "tool": "name", "outcome": "outcome"}
_STEP_BITS, _PERIOD_BITS = 8, 11
_PERIOD_SHIFT = _STEP_BITS + 1
_KEY_SHIFT = _PERIOD_SHIFT + _PERIOD_BITS
MAX_PERIODS = 1 << _PERIOD_BITS
# Calls are counted in runs of about this many, which bounds the memory that sorting them takes.
RUN_CALLS = 1_000_000
_NO_ERRORS = ("ok", "waiting")
_PERCENTILES = (0.5, 0.95, 0.99)


@dataclass(frozen=True, slots=True)
class Periods:
    """The buckets of a query, in microseconds. With a `length` of 0, the whole time is one."""

    start: int
    length: int
    count: int

    @classmethod
    def of(cls, query: PartQuery) -> "Periods":
        since, until = query.filter.since.ToMicroseconds(), query.filter.until.ToMicroseconds()
        if not (length := query.bucket_seconds * 1_000_000):
            return cls(since, 0, 1)
        start = since - since % length
        return cls(start, length, max(1, -((start - until) // length)))


def count(blocks: Iterable[Columns], selection: Selection, query: PartQuery) -> Iterator[CallCounts]:
    periods, numbering = Periods.of(query), Numbering()
    key_of = functools.cache(backend_of)
    run: list[Array] = []
    for columns in blocks:
        places, outcomes = selection.places(columns), columns.column("outcome")
        failures = np.array(
            [(outcome not in _NO_ERRORS) << _STEP_BITS for outcome in outcomes.values], np.int64
        )
        codes = failures.take(outcomes.array[places])
        codes |= np.frombuffer(columns.steps, "u1")[places]
        if periods.length:
            codes |= (columns.time_array[places] - periods.start) // periods.length << _PERIOD_SHIFT
        if query.by:
            column = columns.column(COLUMNS[query.by])
            keys = map(key_of, column.values) if query.by == "backend" else column.values
            codes |= (numbering.of(keys) << _KEY_SHIFT).take(column.array[places])
        run.append(codes)
        if sum(map(len, run)) >= RUN_CALLS:
            yield _counted(run, list(numbering) or [""])
            run = []
    if any(map(len, run)):
        yield _counted(run, list(numbering) or [""])


def _counted(run: Sequence[Array], keys: Sequence[str]) -> CallCounts:
    # Narrower numbers sort faster.
    narrowest = np.min_scalar_type(len(keys) << _KEY_SHIFT)
    codes, counts = np.unique(np.concatenate(run, dtype=narrowest, casting="unsafe"), return_counts=True)
    ends = codes.searchsorted((np.arange(1, len(keys) + 1) << _KEY_SHIFT).astype(narrowest))
    present = np.flatnonzero(np.diff(ends, prepend=0))
    return CallCounts(
        keys=[keys[at] for at in present.tolist()],
        ends=ends[present].tolist(),
        cells=(codes & ((1 << _KEY_SHIFT) - 1)).astype("<u4").tobytes(),
        counts=counts.astype("<u4").tobytes(),
    )


def summary(runs: Iterable[CallCounts], query: PartQuery, limit: int) -> SummarizeCallsResponse:
    """`runs` may come from any parts of the history."""
    whole: list[tuple[Array, Array]] = []
    by_key: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
    calls: Counter[str] = Counter()
    for at, run in enumerate(runs):
        counts = np.frombuffer(run.counts, "<u4")
        whole.append((np.frombuffer(run.cells, "<u4"), counts))
        starts = [0, *run.ends[:-1]]
        totals = np.add.reduceat(counts, starts).tolist()
        for value, start, end, total in zip(run.keys, starts, run.ends, totals, strict=True):
            for key in set(value.split(GROUP_SEPARATOR)) if query.by == "group" else (value,):
                by_key[key].append((at, start, end))
                calls[key] += total
    periods = Periods.of(query)
    reply = SummarizeCallsResponse(total=_series("", whole, periods))
    if query.by:
        reply.keys = len(calls)
        for key in sorted(calls, key=lambda key: (-calls[key], key))[:limit]:
            own = [(whole[at][0][start:end], whole[at][1][start:end]) for at, start, end in by_key[key]]
            reply.series.append(_series(key, own, periods))
    return reply


def _series(key: str, counted: Sequence[tuple[Array, Array]], periods: Periods) -> UsageSeries:
    if not counted:
        return UsageSeries(key=key, usage=Usage())
    cells, counts = (np.concatenate(arrays) for arrays in zip(*counted, strict=True))
    table = np.bincount(cells, counts, periods.count << _PERIOD_SHIFT).reshape(periods.count, 2, -1)
    series = UsageSeries(key=key, usage=next(_usages(table.sum(0, keepdims=True))))
    if periods.length:
        busy = np.flatnonzero(table.any((1, 2)))
        for period, usage in zip(busy.tolist(), _usages(table[busy]), strict=True):
            usage.start_time.seconds = (periods.start + period * periods.length) // 1_000_000
            series.buckets.append(usage)
    return series


def _usages(table: Array) -> Iterator[Usage]:
    """`table` has numbers of calls by period, failure and step."""
    running = (table[:, 0] + table[:, 1]).cumsum(1)
    calls, errors = running[:, -1], table[:, 1].sum(1)
    steps = [(running < calls[:, None] * share).sum(1) for share in _PERCENTILES]
    figures = np.stack([calls, errors, *milliseconds(np.array(steps)).round(3)], 1)
    for total, failed, p50, p95, p99 in figures.tolist():
        yield Usage(calls=int(total), errors=int(failed), p50_ms=p50, p95_ms=p95, p99_ms=p99)
