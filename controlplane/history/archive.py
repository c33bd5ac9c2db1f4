"""One part of the history, in one database. Several control planes may share it.

Each batch arrives as a block of its own. Upkeep merges blocks of like size, so that a call is rewritten only
a few times and a query meets few blocks. Calls leave by whole blocks, the oldest first.

Each site, and each caller who is very busy, is a source with blocks of its own. In a full history, a source
that holds too much loses its own calls, so that it cannot push out those of others.
"""

import hashlib
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from controlplane.api.roles import Scope
from controlplane.history import blocks, counts, senders
from controlplane.history.blocks import MAX_BLOCK_CALLS, Block, Columns
from controlplane.history.database import Connection, Database, HistoryUnavailable, Sql
from controlplane.history.selection import Selection
from toolway.cluster.limits import RESEND_SECONDS
from toolway.v1.history_pb2 import CallBatch, PartAnswer, PartQuery, TimedLine

# Of the tables and of the blocks in them.
SCHEMA_VERSION = 1
_TABLES = (
    """CREATE TABLE toolway_history_blocks (
        id {key}, first_time BIGINT NOT NULL, last_time BIGINT NOT NULL, calls BIGINT NOT NULL,
        size BIGINT NOT NULL, source TEXT NOT NULL, columns {bytes} NOT NULL, frames {bytes} NOT NULL)""",
    "CREATE TABLE toolway_history_batches (id TEXT PRIMARY KEY, stored_time BIGINT NOT NULL)",
    """CREATE TABLE toolway_history_losses (
        first_time BIGINT NOT NULL, last_time BIGINT NOT NULL, calls BIGINT NOT NULL)""",
    senders.TABLE,
)
_ADD_LOSS = "INSERT INTO toolway_history_losses VALUES (?, ?, ?)"
# Bounds the loss that one batch reports, so that no worker can make their sum overflow.
MAX_LOST_CALLS = 2**32
# So many blocks of like size are merged into one.
MERGE_BLOCKS = 16
# A block spans at most this share of the retention time, and a call outstays its time by no more.
SPAN_SHARE = 1 / 30
# A block takes about this share of the size bound at most, so that dropping one leaves most calls.
SIZE_SHARE = 1 / 8
# In a full history, one source keeps at most this share of the size bound at the cost of older calls.
SOURCE_SHARE = 1 / 8
# More reports of losses are summed up into one, which then spans all their times.
MAX_LOSSES = 10_000


class _Entry(NamedTuple):
    """What the database knows of a block. Times are in microseconds since 1970."""

    id: int
    first_time: int
    last_time: int
    calls: int
    size: int
    # A hash of the site or caller that has the block to itself. Empty for a block of many.
    source: str


class Archive:
    """`members` gives the ids of those who are in the cluster now."""

    def __init__(
        self,
        database: Database,
        keep_seconds: float,
        max_bytes: int,
        clock: Callable[[], float] = time.time,
        members: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._database, self._clock, self._members = database, clock, members
        self._keep, self._max_bytes = int(keep_seconds * 1e6), max_bytes
        self._writer = Connection(database, database.begin_write)
        self._reader = Connection(database, database.begin_read)
        self._part = ""

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

    async def part(self) -> str:
        """The id that the database got when it was made. The first call makes the tables."""
        self._part = self._part or await self._writer.run(self._prepare)
        return self._part

    async def append(self, batch: CallBatch, site: str = "") -> int:
        """Stores the batch, unless it is stored already. Gives the bytes that it takes."""

        def write(sql: Sql) -> int:
            now = self._now()
            claim = "INSERT INTO toolway_history_batches VALUES (?, ?) ON CONFLICT DO NOTHING RETURNING id"
            if not sql(claim, batch.id, now):
                return 0
            groups = {who: own.names for who, own in batch.groups.items()}
            made = (
                {site: blocks.block_of(batch.lines, groups)}
                if site
                else blocks.blocks_of(batch.lines, groups)
            )
            times = np.concatenate([block.columns.time_array for block in made.values()])
            until = int(times.max()) if len(times) else now
            if batch.parting:
                senders.parted(sql, batch.worker)
            elif batch.worker in self._members():
                senders.heard(sql, batch.worker, until)
            if batch.lost_calls:
                sql(_ADD_LOSS, batch.lost_since, until, min(batch.lost_calls, MAX_LOST_CALLS))
            return sum(_insert(sql, block, _hashed(who)) for who, block in made.items()) if len(times) else 0

        await self.part()
        return await self._writer.run(write)

    async def vouch(self, worker: str) -> None:
        """Notes that the worker has sent all its calls, for other parts that may not hear of it."""
        if worker in self._members():
            await self._writer.run(lambda sql: senders.vouch(sql, worker))

    async def upkeep(self) -> None:
        await self.part()
        await self._writer.run(self._drop_old)
        # Each merge is a transaction of its own, so that batches get their turn.
        while await self._writer.run(self._merge_once):
            pass

    async def read(self, query: PartQuery) -> PartAnswer:
        answer = PartAnswer(part=await self.part())
        selection = Selection(query.filter, Scope(frozenset(query.scope)))
        expired = self._now() - self._keep
        selection.since = max(selection.since, expired)

        def work(sql: Sql) -> None:
            entries = [entry for entry in _entries(sql) if entry.last_time >= expired]
            if entries:
                oldest = min(entry.first_time for entry in entries)
                answer.coverage.oldest_time.FromMicroseconds(max(oldest, expired))
            losses = "SELECT SUM(calls) FROM toolway_history_losses WHERE last_time >= ? AND first_time < ?"
            answer.coverage.lost_calls = int(sql(losses, selection.since, selection.until)[0][0] or 0)
            senders.report(sql, self._members(), selection.since, answer)
            entries = [
                e for e in entries if e.last_time >= selection.since and e.first_time < selection.until
            ]
            if query.newest:
                answer.lines.extend(_newest(sql, entries, selection, query.newest))
            else:
                answer.counts.extend(counts.count((_columns(sql, e.id) for e in entries), selection, query))

        await self._reader.run(work)
        return answer

    def _now(self) -> int:
        return int(self._clock() * 1e6)

    def _prepare(self, sql: Sql) -> str:
        sql("CREATE TABLE IF NOT EXISTS toolway_history (version INTEGER NOT NULL, part TEXT NOT NULL)")
        if not (rows := sql("SELECT version, part FROM toolway_history")):
            for table in _TABLES:
                sql(table.format(key=self._database.key_type, bytes=self._database.bytes_type))
            rows = [(SCHEMA_VERSION, secrets.token_hex(8))]
            sql("INSERT INTO toolway_history VALUES (?, ?)", *rows[0])
        version, part = rows[0]
        if version > SCHEMA_VERSION:
            raise HistoryUnavailable(
                f"A later release wrote the history in {self._database.name}. Upgrade toolway. "
                "Nothing was changed."
            )
        return str(part)

    def _drop_old(self, sql: Sql) -> None:
        now, entries = self._now(), _entries(sql)
        kept = self._fitting([entry for entry in entries if entry.last_time >= now - self._keep])
        start = min((entry.first_time for entry in kept), default=now)
        for entry in set(entries).difference(kept):
            sql("DELETE FROM toolway_history_blocks WHERE id = ?", entry.id)
            if entry.source and entry.last_time > start:
                sql(_ADD_LOSS, entry.first_time, entry.last_time, entry.calls)
        sql("DELETE FROM toolway_history_losses WHERE last_time < ?", now - self._keep)
        sums = "SELECT COUNT(*), MIN(first_time), MAX(last_time), SUM(calls) FROM toolway_history_losses"
        if (found := sql(sums)[0])[0] > MAX_LOSSES:
            sql("DELETE FROM toolway_history_losses")
            sql(_ADD_LOSS, found[1], found[2], min(int(found[3]), MAX_LOST_CALLS))
        senders.upkeep(sql, self._members(), now, now - self._keep)
        sql("DELETE FROM toolway_history_batches WHERE stored_time < ?", now - 2 * RESEND_SECONDS * 1_000_000)

    def _fitting(self, entries: Sequence[_Entry]) -> list[_Entry]:
        """The blocks that stay within the size bound."""
        kept, sizes = list(entries), Counter[str]()
        for entry in entries:
            sizes[entry.source] += entry.size
        while sizes.total() > self._max_bytes:
            greedy = (s for s, size in sizes.most_common(2) if s and size > self._max_bytes * SOURCE_SHARE)
            source = next(greedy, None)
            kept.remove(oldest := next(entry for entry in kept if source in (None, entry.source)))
            sizes[oldest.source] -= oldest.size
        return kept

    def _merge_once(self, sql: Sql) -> bool:
        if not (chosen := self._next_merge(_entries(sql))):
            return False
        take = "DELETE FROM toolway_history_blocks WHERE id = ? RETURNING columns, frames"
        rows = (sql(take, entry.id)[0] for entry in chosen)
        taken = [
            Block(blocks.decode_columns(columns), blocks.decode_frames(frames)) for columns, frames in rows
        ]
        _insert(sql, blocks.merged(taken), chosen[0].source)
        return True

    def _next_merge(self, entries: Sequence[_Entry]) -> list[_Entry]:
        """Blocks of one source and span of time. While the span lasts they must be many, and of like size."""
        span = max(1, int(self._keep * SPAN_SHARE))
        current, max_size = self._now() // span, self._max_bytes * SIZE_SHARE
        alike: defaultdict[tuple[int, str, int], list[_Entry]] = defaultdict(list)
        for entry in entries:
            if 2 * entry.calls <= MAX_BLOCK_CALLS and 2 * entry.size <= max_size:
                at = entry.last_time // span
                alike[at, entry.source, len(f"{entry.calls:x}") if at >= current else 0].append(entry)
        for (at, _, _), group in alike.items():
            calls, sizes = (np.cumsum(each) for each in zip(*((e.calls, e.size) for e in group), strict=True))
            fitting = int(((calls <= MAX_BLOCK_CALLS) & (sizes <= max_size)).sum())
            if fitting < len(group) or fitting >= (MERGE_BLOCKS if at >= current else 2):
                return group[:fitting]
        return []


def _entries(sql: Sql) -> list[_Entry]:
    """Oldest first."""
    rows = sql("SELECT id, first_time, last_time, calls, size, source FROM toolway_history_blocks")
    return sorted(map(_Entry._make, rows), key=lambda entry: entry.last_time)


def _columns(sql: Sql, block_id: int) -> Columns:
    return blocks.decode_columns(
        sql("SELECT columns FROM toolway_history_blocks WHERE id = ?", block_id)[0][0]
    )


def _hashed(source: str) -> str:
    """A subject can be long, and can hold characters that PostgreSQL refuses."""
    return source and hashlib.sha256(source.encode()).hexdigest()[:16]


def _insert(sql: Sql, block: Block, source: str) -> int:
    times = block.columns.time_array
    columns, frames = msgspec.msgpack.encode(block.columns), msgspec.msgpack.encode(block.frames)
    size = len(columns) + len(frames)
    sql(
        "INSERT INTO toolway_history_blocks (first_time, last_time, calls, size, source, columns, frames) "
        "VALUES (?, ?, ?, ?, ?, ?, ?)",
        *(int(times.min()), int(times.max()), len(times), size, source, columns, frames),
    )
    return size


def _newest(sql: Sql, entries: Sequence[_Entry], selection: Selection, most: int) -> Iterator[TimedLine]:
    """The lines of the newest calls, and of all that ended in the same microsecond as the last of them."""
    # Each row has a call's time, its block and its place there.
    found, floor = np.empty((0, 3), np.int64), selection.since
    for entry in reversed(entries):
        if entry.last_time < floor:
            break
        columns = _columns(sql, entry.id)
        places = np.arange(entry.calls)[selection.places(columns)]
        own = np.stack([columns.time_array[places], np.full(len(places), entry.id), places], 1)
        found = np.concatenate([found, own])
        if len(found) >= most:
            floor = np.partition(found[:, 0], -most)[-most]
            found = found[found[:, 0] >= floor]
    for block_id in np.unique(found[:, 1]).tolist():
        frames = sql("SELECT frames FROM toolway_history_blocks WHERE id = ?", block_id)[0][0]
        times, _, wanted = found[found[:, 1] == block_id].T.tolist()
        for at, line in zip(times, blocks.lines_at(blocks.decode_frames(frames), wanted), strict=True):
            yield TimedLine(time=at, json=line)
