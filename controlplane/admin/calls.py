"""The Admin methods that ask the call history. Each keeps to the backends in the admin's scope."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from controlplane.admin.inspector import Inspector
from controlplane.admin.teams import views
from controlplane.api.auth import Method, RpcCall
from controlplane.api.roles import VIEWER
from controlplane.history import counts
from controlplane.history.selection import tool_test
from controlplane.history.service import History
from controlplane.state.repository import Repository
from toolway.errors import UserError
from toolway.v1 import history_pb2 as pb

PAGE_CALLS, MAX_PAGE_CALLS = 100, 1000
SERIES, MAX_SERIES = 20, 1000
# Bounds the size of a summary, in buckets over all its series.
MAX_BUCKETS = 50_000
MAX_BUCKET_SECONDS = 366 * 86400
# Bounds the work of matching a pattern.
MAX_FILTER_BYTES = 2000
# A call is not left out because its worker's clock is ahead by less than this.
SKEW_SECONDS = 60


@dataclass
class CallMethods:
    history: History
    config: Repository
    inspector: Inspector

    def methods(self) -> dict[str, Method]:
        return {
            "ListCalls": Method(self._list, [VIEWER], scoped=True),
            "SummarizeCalls": Method(self._summarize, [VIEWER], scoped=True),
            "ListUnusedTools": Method(self._unused, [VIEWER], scoped=True),
        }

    async def _list(self, request: pb.ListCallsRequest, call: RpcCall) -> pb.ListCallsResponse:
        """A page token has the time of the last call given, and how many calls of that time were given."""
        size = _bounded("page_size", request.page_size, PAGE_CALLS, MAX_PAGE_CALLS)
        query, skip = self._query(request.filter, call), 0
        if request.page_token:
            try:
                last, skip = map(int, request.page_token.split("-"))
                query.filter.until.FromMicroseconds(last + 1)
            except ValueError:
                raise UserError("page_token is not one that this method gave.") from None
        query.newest = min(skip, MAX_PAGE_CALLS) + size + 1
        answers = await self.history.read(query)
        lines = sorted(((line.time, line.json) for answer in answers for line in answer.lines), reverse=True)
        reply, end = pb.ListCallsResponse(coverage=_coverage(answers)), skip + size
        for _, line in lines[skip:end]:
            reply.calls.add().update(views.call(msgspec.json.decode(line), call.scope))
        if len(lines) > end:
            last = lines[end - 1][0]
            reply.next_page_token = f"{last}-{sum(at == last for at, _ in lines[:end])}"
        return reply

    async def _summarize(self, request: pb.SummarizeCallsRequest, call: RpcCall) -> pb.SummarizeCallsResponse:
        if request.by and request.by not in counts.COLUMNS:
            raise UserError(
                f"Calls are summed up by {', '.join(counts.COLUMNS)}, not by {request.by[:50]!r}."
            )
        if request.bucket.nanos or not 0 <= request.bucket.seconds <= MAX_BUCKET_SECONDS:
            raise UserError("A bucket must be a whole number of seconds, and a year at most.")
        limit = _bounded("limit", request.limit, SERIES, MAX_SERIES)
        query = self._query(request.filter, call)
        query.by, query.bucket_seconds = request.by, request.bucket.seconds
        most = min(counts.MAX_PERIODS, MAX_BUCKETS // (limit if request.by else 1))
        if (periods := counts.Periods.of(query).count) > most:
            raise UserError(
                f"That time has {periods:,} buckets, and {most:,} is the most here. "
                "Give a later `since`, longer buckets or a lower `limit`."
            )
        answers = await self.history.read(query)
        runs = [run for answer in answers for run in answer.counts]
        reply = await asyncio.to_thread(counts.summary, runs, query, limit)
        reply.coverage.CopyFrom(_coverage(answers))
        return reply

    async def _unused(self, request: pb.ListUnusedToolsRequest, call: RpcCall) -> pb.ListUnusedToolsResponse:
        query = self._query(request.filter, call)
        query.by = "tool"
        answers = await self.history.read(query)
        used = {key for answer in answers for run in answer.counts for key in run.keys}
        snapshot = await self.inspector.snapshot(await self.config.latest())
        tools = set(filter(tool_test(query.filter, call.scope), snapshot.tools))
        return pb.ListUnusedToolsResponse(
            tools=sorted(tools - used), total=len(tools), coverage=_coverage(answers)
        )

    def _query(self, asked: pb.CallFilter, call: RpcCall) -> pb.PartQuery:
        if asked.ByteSize() > MAX_FILTER_BYTES:
            raise UserError(f"A filter may have {MAX_FILTER_BYTES:,} bytes.")
        query, now = pb.PartQuery(filter=asked, scope=call.scope.entries), time.time()
        if not asked.HasField("since"):
            query.filter.since.seconds = int(now - self.history.keep_seconds)
        if not asked.HasField("until"):
            query.filter.until.seconds = int(now + SKEW_SECONDS)
        try:
            is_empty = query.filter.since.ToMicroseconds() >= query.filter.until.ToMicroseconds()
        except ValueError as error:
            raise UserError(str(error)) from None
        if is_empty and asked.HasField("since"):
            raise UserError("`since` must be before `until`, which is now by default.")
        return query


def _bounded(name: str, asked: int, default: int, most: int) -> int:
    if asked < 0:
        raise UserError(f"{name} must not be negative.")
    return min(asked or default, most)


def _coverage(answers: Sequence[pb.PartAnswer]) -> pb.Coverage:
    parts = [answer.coverage for answer in answers]
    oldest = [part.oldest_time for part in parts if part.HasField("oldest_time")]
    return pb.Coverage(
        oldest_time=min(oldest, key=lambda at: at.ToMicroseconds(), default=None),
        lost_calls=sum(part.lost_calls for part in parts),
        missing=[why for part in parts for why in part.missing],
    )
