"""The Sessions service: one record for each session, so that another worker can take it over.

Every control plane keeps a small index of all records. Renewals, the bound per caller and expiry work from
that index, and so cost the store almost nothing. The index also shows each takeover, whichever control plane
stored it. A former owner hears of it at once, or when it next joins if its stream is down just then.

The records of edge workers lie in a folder of their token's own, and all count as those of one caller.
So an edge worker can neither read nor write another's record, nor use up a real caller's allowance.
"""

import asyncio
import contextlib
import hashlib
import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import anyio

from controlplane.api.auth import CLUSTER, EDGE, Method, RpcCall
from controlplane.cluster.edge.claims import check_id, writer_of
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import MemberStream, Publisher
from controlplane.errors import Aborted, Exhausted, FailedPrecondition, NotFound
from controlplane.store import Conflict, Entry, Store, Unavailable, follow, write_unless_changed
from controlplane.store.write_budget import RECORDS, WriteBudget
from toolway.caching import remember
from toolway.cluster.limits import IDLE_SECONDS, MAX_SESSIONS_PER_CALLER
from toolway.errors import UserError
from toolway.v1.config_pb2 import ToMember
from toolway.v1.sessions_pb2 import (
    GetSessionRequest,
    RenewSessionsRequest,
    RenewSessionsResponse,
    SessionMoved,
    SessionRecord,
)
from toolway.v1.stored_pb2 import StoredSession

PREFIX = "sessions/"
MAX_ID_BYTES = 1024
MAX_RECORD_BYTES = 256 * 1024
# Bounds what one caller's open sessions make the store hold. Their closed ones may take as much again.
MAX_CALLER_BYTES = 32 * 1024 * 1024
# A renewal rewrites a record only once this share of the idle time has passed since the last write.
# A record lasts that much longer, so that none expires early.
RENEWAL_SHARE = 1 / 8
# Closed records are what makes a deleted session stay deleted. A caller keeps this many per open one allowed.
CLOSED_PER_OPEN = 10
SWEEP_SECONDS = 60
# Records read from the store at a time to be renewed.
PARALLEL_READS = 100
# Takeovers that are kept for former owners who join again. A worker learns of an older one when it renews.
MAX_TAKEOVERS = 10_000


class _Summary(NamedTuple):
    subject: str
    owner: str
    epoch: int
    closed: bool
    touched: float
    revision: int
    size: int


class Sessions:
    def __init__(
        self,
        store: Store,
        cluster: Cluster,
        publisher: Publisher,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._store, self._cluster, self._publisher = store, cluster, publisher
        self._clock = clock
        self._index: dict[str, _Summary] = {}
        # The ids of each caller's open records, with those that are being written.
        self._open: dict[str, set[str]] = {}
        # The size of each caller's open records.
        self._bytes = Counter[str]()
        self._budget = WriteBudget(RECORDS)
        self._loaded = asyncio.Event()
        # By former owner and the record's id.
        self._takeovers: dict[tuple[str, str], SessionMoved] = {}
        publisher.on_join = self._retell

    def methods(self) -> dict[str, Method]:
        return {
            "GetSession": Method(self._get_for, [CLUSTER, EDGE]),
            "PutSession": Method(self._put_for, [CLUSTER, EDGE]),
            "RenewSessions": Method(self._renew_for, [CLUSTER, EDGE]),
        }

    async def _get_for(self, request: GetSessionRequest, call: RpcCall) -> SessionRecord:
        record = await self.get(_folder(call.edge.id if call.edge else "") + request.id)
        record.id = request.id
        return record

    async def _put_for(self, record: SessionRecord, call: RpcCall) -> SessionRecord:
        id = record.id
        if call.edge:
            check_id(record.owner, call.edge)
            record.id, record.subject = _folder(call.edge.id) + id, writer_of(call.edge.id)
            self._budget.charge(record.subject, record.ByteSize())
        elif self._store.shared and not self._ends_or_moves(record):
            self._budget.charge(record.subject, record.ByteSize())
        stored = await self.put(record)
        stored.id = id
        return stored

    def _ends_or_moves(self, record: SessionRecord) -> bool:
        """A caller who writes too much can still end their sessions, and keeps them when a worker fails."""
        known = self._index.get(record.id)
        return record.epoch > (known.epoch if known else 0) or bool(known and record.closed)

    async def _renew_for(self, request: RenewSessionsRequest, call: RpcCall) -> RenewSessionsResponse:
        folder = _folder(call.edge.id if call.edge else "")
        request.ids[:] = [folder + id for id in request.ids]
        response = await self.renew(request)
        for moved in response.moved:
            moved.id = moved.id.removeprefix(folder)
        return response

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, self._store, PREFIX, self._receive)
            await self._loaded.wait()
            while True:
                with contextlib.suppress(Unavailable):
                    await self.sweep()
                await asyncio.sleep(SWEEP_SECONDS)

    async def get(self, id: str) -> SessionRecord:
        stored, _ = await self._read(id)
        if stored is None:
            raise NotFound("There is no such session, or it has expired.")
        return stored.record

    async def put(self, record: SessionRecord) -> SessionRecord:
        if record.ByteSize() > MAX_RECORD_BYTES:
            raise UserError(f"A session's record may have at most {MAX_RECORD_BYTES} bytes.")
        before, revision = await self._read(record.id)
        was = before.record if before else SessionRecord()
        if record.revision != was.revision:
            raise Aborted("The session's record has changed.")
        after = StoredSession(record=record, touched=self._clock(), labels=self._labels(record.owner))
        after.record.revision += 1
        if before:
            if record.subject != was.subject or record.epoch < was.epoch:
                raise FailedPrecondition("A session keeps its caller, and its epoch never falls.")
            if after.labels and before.labels not in ("", after.labels):
                raise FailedPrecondition("A session moves only among workers with the same labels.")
            after.labels = after.labels or before.labels
        key, value = PREFIX + record.id, after.SerializeToString()
        if not record.closed:
            self._check_size(record, len(value))
        evicted = [] if before or record.closed else self._make_room(record)
        try:
            revision = await self._store.commit({key: revision}, {key: value}, evicted)
        except Conflict:
            entry = await self._store.get(key)
            current = StoredSession.FromString(entry.value).record if entry else SessionRecord()
            if entry and current.revision == record.revision:
                # Only a renewal came between.
                return await self.put(record)
            if entry is None or entry.value != value:
                raise Aborted("The session's record has changed.") from None
            revision = entry.revision
        finally:
            if record.id not in self._index:
                self._release(record.subject, record.id)
        self._receive(
            [Entry(key, value, revision), *(Entry(old, b"", revision, True) for old in evicted)], False
        )
        return after.record

    async def renew(self, request: RenewSessionsRequest) -> RenewSessionsResponse:
        await self._loaded.wait()
        response, due = RenewSessionsResponse(), []
        fresh = self._clock() - IDLE_SECONDS * RENEWAL_SHARE
        for id in request.ids:
            summary = self._index.get(id)
            # Another owner is read from the store too: the index may be a moment behind a takeover.
            if summary and (summary.owner != request.owner or summary.touched < fresh):
                due.append(id)
        for start in range(0, len(due), PARALLEL_READS):
            ids = due[start : start + PARALLEL_READS]
            writes = []
            for id, (stored, revision) in zip(ids, await asyncio.gather(*map(self._read, ids)), strict=True):
                if stored and stored.record.owner != request.owner:
                    response.moved.append(_moved(id, stored.record))
                elif stored:
                    stored.touched = self._clock()
                    writes.append(Entry(PREFIX + id, stored.SerializeToString(), revision))
            await write_unless_changed(self._store, writes)
        return response

    async def sweep(self) -> None:
        """Delete the records that have expired, and each caller's oldest closed ones past their bound."""
        cutoff = self._cutoff()
        gone = {id: summary for id, summary in self._index.items() if summary.touched < cutoff}
        closed: dict[str, list[tuple[str, _Summary]]] = {}
        for id, summary in self._index.items():
            if summary.closed:
                closed.setdefault(summary.subject, []).append((id, summary))
        for records in closed.values():
            records.sort(key=lambda item: -item[1].touched)
            sizes = itertools.accumulate(summary.size for _, summary in records)
            fitting = sum(size <= MAX_CALLER_BYTES for size in sizes)
            gone.update(records[min(fitting, MAX_SESSIONS_PER_CALLER * CLOSED_PER_OPEN) :])
        deletions = (Entry(PREFIX + id, b"", summary.revision, deleted=True) for id, summary in gone.items())
        await write_unless_changed(self._store, deletions)

    def _cutoff(self) -> float:
        return self._clock() - IDLE_SECONDS * (1 + RENEWAL_SHARE)

    async def _read(self, id: str) -> tuple[StoredSession | None, int]:
        """The record unless it has expired, and the key's revision."""
        if not 0 < len(id.encode()) <= MAX_ID_BYTES:
            raise UserError(f"A session's id has 1 to {MAX_ID_BYTES} bytes.")
        entry = await self._store.get(PREFIX + id)
        if entry is None:
            return None, 0
        stored = StoredSession.FromString(entry.value)
        return (stored if stored.touched >= self._cutoff() else None), entry.revision

    def _check_size(self, record: SessionRecord, size: int) -> None:
        known = self._index.get(record.id)
        more = size - (known.size if known and not known.closed else 0)
        if more > 0 and self._bytes[record.subject] + more > MAX_CALLER_BYTES:
            raise Exhausted(f"The sessions of {record.subject} may take {MAX_CALLER_BYTES >> 20} MiB in all.")

    def _make_room(self, record: SessionRecord) -> list[str]:
        """Count a new record against its caller. At the bound, gives one to drop whose worker is gone."""
        ids, evicted = self._open.setdefault(record.subject, set()), []
        if len(ids) >= MAX_SESSIONS_PER_CALLER and record.id not in ids:
            cutoff, members = self._cutoff(), self._cluster.members
            held = ((self._index[id], id) for id in ids if id in self._index)
            unused = [(s.touched, id) for s, id in held if s.owner not in members or s.touched < cutoff]
            if not unused:
                raise Exhausted(f"{record.subject} holds {len(ids)} sessions, which is the most allowed.")
            _, oldest = min(unused)
            ids.remove(oldest)
            evicted.append(PREFIX + oldest)
        ids.add(record.id)
        return evicted

    def _release(self, subject: str, id: str) -> None:
        ids = self._open.get(subject, set())
        ids.discard(id)
        if not ids:
            self._open.pop(subject, None)

    def _count(self, summary: _Summary, sign: int) -> None:
        if not summary.closed:
            self._bytes[summary.subject] += sign * summary.size
            if not self._bytes[summary.subject]:
                del self._bytes[summary.subject]

    def _labels(self, owner: str) -> str:
        member = self._cluster.members.get(owner)
        return hashlib.sha256(repr(sorted(member.labels.items())).encode()).hexdigest()[:16] if member else ""

    def _note_takeover(self, former_owner: str, id: str, record: SessionRecord) -> None:
        self._takeovers.pop((record.owner, id), None)
        moved = remember(self._takeovers, (former_owner, id), _moved(id, record), MAX_TAKEOVERS)
        if link := self._publisher.links.get(former_owner):
            _push(link, moved)

    def _retell(self, link: MemberStream) -> None:
        for (former_owner, id), moved in self._takeovers.items():
            if former_owner == link.member.id and id in self._index:
                _push(link, moved)

    def _receive(self, entries: Iterable[Entry], whole: bool) -> None:
        before = self._index
        if whole:
            self._index, self._open, self._bytes = {}, {}, Counter()
            self._loaded.set()
        for entry in entries:
            id = entry.key[len(PREFIX) :]
            known = before.get(id)
            if known and not whole:
                if known.revision >= entry.revision:
                    continue
                del self._index[id]
                self._release(known.subject, id)
                self._count(known, -1)
            if not entry.deleted:
                stored = StoredSession.FromString(entry.value)
                record = stored.record
                subject, owner = sys.intern(record.subject), sys.intern(record.owner)
                summary = self._index[id] = _Summary(
                    subject,
                    owner,
                    record.epoch,
                    record.closed,
                    stored.touched,
                    entry.revision,
                    len(entry.value),
                )
                self._count(summary, 1)
                if known and record.epoch > known.epoch and owner != known.owner:
                    self._note_takeover(known.owner, id, record)
                if not record.closed:
                    self._open.setdefault(subject, set()).add(id)


def _folder(edge: str) -> str:
    return f"{edge}/" if edge else ""


def _push(link: MemberStream, moved: SessionMoved) -> None:
    message = ToMember(session_moved=moved)
    message.session_moved.id = moved.id.removeprefix(_folder(link.member.edge))
    link.push(message)


def _moved(id: str, record: SessionRecord) -> SessionMoved:
    return SessionMoved(id=id, owner=record.owner, owner_address=record.owner_address, epoch=record.epoch)
