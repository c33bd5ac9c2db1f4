"""Keeps each backend's catalog in step with its settings and with its document or listing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import chain

from controlplane.catalogs import hints
from controlplane.catalogs.build import Built, Job, pack_document
from controlplane.catalogs.compile_pool import CompilePool
from controlplane.errors import Aborted, FailedPrecondition
from controlplane.state import blobs, secret_fields
from controlplane.state.repository import Repository
from controlplane.state.validation import has_document_url, kind_of
from controlplane.state.version import MOUNTS, Draft, State
from controlplane.store.write_budget import CATALOGS, WriteBudget
from toolway.catalog import decode_catalog
from toolway.cluster.backend_fields import KEEP_CATALOG
from toolway.cluster.restrictions import resources, restricts
from toolway.cluster.snapshot import Snapshot
from toolway.errors import UserError
from toolway.policy.near_misses import Miss, Offer, held_back, missed_in
from toolway.policy.patterns import Pattern
from toolway.v1.admin_pb2 import CatalogChange
from toolway.v1.backend_pb2 import Backend
from toolway.v1.stored_pb2 import Mount
from toolway.version import VERSION

log = logging.getLogger(__name__)

CHANGES_KEPT = 20


class Misspelt(UserError):
    """A server's first list of tools shows that a rule misspells one, so none of them is served."""

    def __init__(self, miss: Miss, etag: str) -> None:
        super().__init__(f"its tools are not served, because of {miss.title}: {miss}")
        self.rule, self.etag = miss.title, etag


@dataclass
class Memo:
    """What one change has fetched and built so far, so that working it out again does nothing twice."""

    documents: dict[str, bytes] = field(default_factory=dict)
    built: dict[Job, Built] = field(default_factory=dict)


class Mounts:
    def __init__(self, config: Repository) -> None:
        self._config = config
        self._pool = CompilePool()
        self.budget = WriteBudget(CATALOGS)

    async def apply(
        self, draft: Draft, backend: Backend, files: dict[str, bytes], memo: Memo, former: bytes = b""
    ) -> Mount:
        """Mount a backend that an admin wrote. Unless its document is new, it keeps the source that it has.

        So no edit of the settings lets a backend's own changes slip past review or move its origins.
        `former` is the packed document that a rollback brings back.
        """
        name, before = backend.name, draft.base.mount(backend.name)
        stored = draft.base.backends.get(name)
        is_same = stored and (kind_of(stored), stored.openapi) == (kind_of(backend), backend.openapi)
        mount = secret_fields.copy_of(before) if is_same else Mount(names=before.names)
        source = b""
        if former or files or (backend.openapi and not is_same):
            source = former or await self._document(draft, backend, files, memo)
            mount.source = draft.add_blob(source)
        settings, inputs = _settings(backend)
        served = draft.base.catalogs.get(mount.catalog, b"")
        if mount.source and not (served and mount.source == before.source and inputs == before.inputs):
            over = draft.base.catalogs.get(before.catalog, b"") if stored and stored.openapi else b""
            names = await self._read(mount.names)
            job = Job(settings, source or await self._read(mount.source), names, applied_over=over)
            try:
                built = await self._build(job, memo)
            except UserError:
                # The new settings may name what only the change under review has, or a newer document.
                if not source and mount.pending_source:
                    await self._build(replace(job, source=await self._read(mount.pending_source)), memo)
                    source = job.source
                elif source or not has_document_url(backend) or backend.changes == "review":
                    raise
                else:
                    source = await self._document(draft, backend, files, memo)
                    mount.source = draft.add_blob(source)
                built = await self._build(Job(settings, source, names, served), memo)
            _install(draft, mount, built, inputs)
        if mount != before or (mount.catalog and not served):
            draft.records[MOUNTS, name] = mount
        return mount

    async def _document(self, draft: Draft, backend: Backend, files: dict[str, bytes], memo: Memo) -> bytes:
        if backend.name not in memo.documents:
            if files:
                document = await asyncio.to_thread(pack_document, backend.openapi, files)
            elif has_document_url(backend):
                document = await fetch_document(secret_fields.opened(backend, draft.base.ring))
            else:
                raise UserError(f"openapi: {backend.openapi!r} is not a URL, and `files` does not hold it.")
            memo.documents[backend.name] = document
        return memo.documents[backend.name]

    def remove(self, draft: Draft, name: str) -> None:
        names = draft.base.mount(name).names
        draft.records[MOUNTS, name] = Mount(names=names) if names else None

    async def refresh(self, backend: Backend, source: bytes) -> CatalogChange | None:
        """Take what a backend offers now. Gives the change to its definitions, if there is a new one."""
        memo = Memo()
        change = None

        async def edit(draft: Draft) -> None:
            nonlocal change
            if draft.base.backends.get(backend.name, Backend()).etag != backend.etag:
                raise Aborted("the backend was changed meanwhile")
            change = await self._take(draft, backend, source, memo, approved=False)

        draft, _ = await self._config.change(edit, grouped=True)
        if draft.records:
            self.budget.spend(backend.name, sum(map(len, draft.new_blobs().values())))
        return change

    async def accept(self, name: str, change_id: str, check: Callable[[Draft], Awaitable[None]]) -> None:
        """`check` gets the draft that would serve the change, and raises to refuse it."""
        memo = Memo()

        async def edit(draft: Draft) -> None:
            mount = _under_review(draft, name, change_id)
            source = await self._read(mount.pending_source)
            await self._take(draft, draft.base.backends[name], source, memo, approved=True)
            await check(draft)

        await self._config.change(edit)

    async def reject(self, name: str, change_id: str) -> None:
        async def edit(draft: Draft) -> None:
            mount = draft.records[MOUNTS, name] = secret_fields.copy_of(_under_review(draft, name, change_id))
            mount.rejected_change = mount.pending_change

        await self._config.change(edit)

    async def changes(self, mount: Mount) -> list[CatalogChange]:
        found = []
        for digest in filter(None, (mount.pending_change, *mount.changes)):
            change = CatalogChange.FromString(await self._read(digest))
            change.id, change.pending = id_of(digest), digest == mount.pending_change
            change.rejected = change.pending and digest == mount.rejected_change
            found.append(change)
        return found

    async def _take(
        self, draft: Draft, backend: Backend, source: bytes, memo: Memo, approved: bool
    ) -> CatalogChange | None:
        before = draft.base.mount(backend.name)
        draft.reads = lambda table, name, record: (
            (table, name) == ("backends", backend.name)
            or bool(table == "toolsets" or restricts(record) or getattr(record, "when", ""))
        )
        mount, change = secret_fields.copy_of(before), None
        digest = draft.add_blob(source)
        settings, inputs = _settings(backend)
        served = draft.base.catalogs.get(before.catalog, b"")
        if digest == before.pending_source and backend.changes == "review" and not approved:
            return None
        if served and (digest, inputs) == (before.source, before.inputs):
            mount.pending_source = mount.pending_change = ""
        else:
            names, former_hints = await self._read(before.names), await self._read(before.former_hints)
            built = await self._build(Job(settings, source, names, served, former_hints=former_hints), memo)
            snapshot, lifted = draft.base.snapshot(), ""
            if not served and _has_patterns(snapshot):
                await asyncio.to_thread(_check_patterns, draft.base, backend.name, built.catalog)
            elif built.change and not approved:
                doubts = chain(
                    hints.lifted(snapshot, built.new_hints),
                    hints.escapes(snapshot, backend, served, built.catalog),
                )
                lifted = await asyncio.to_thread(next, doubts, "")
            record = ""
            if built.change:
                change = CatalogChange.FromString(built.change)
                record = await self._record(draft, change, before.pending_change)
            if change and not approved and (lifted or backend.changes == "review"):
                if record == before.pending_change:
                    change = None
                else:
                    change.pending = True
                    if lifted:
                        log.warning("%s must be reviewed: %s", backend.name, lifted)
                mount.pending_source, mount.pending_change = digest, record
            elif built.catalog != served or inputs != before.inputs or before.pending_change:
                mount.source = digest
                mount.changes[:] = [*filter(None, [record]), *before.changes][:CHANGES_KEPT]
                mount.former_hints = draft.add_blob(built.former_hints) if built.former_hints else ""
                _install(draft, mount, built, inputs)
        if mount != before or not served:
            draft.records[MOUNTS, backend.name] = mount
        return change

    async def _record(self, draft: Draft, change: CatalogChange, pending: str) -> str:
        """Store a change. One that already waits keeps its id, which a reviewer may be about to accept."""
        if pending and CatalogChange.FromString(await self._read(pending)).definitions == change.definitions:
            return pending
        change.time.FromNanoseconds(time.time_ns())
        return draft.add_blob(change.SerializeToString())

    async def _read(self, digest: str) -> bytes:
        return await blobs.read(self._config.store, digest) if digest else b""

    async def _build(self, job: Job, memo: Memo) -> Built:
        if job not in memo.built:
            memo.built[job] = await self._pool.build(job)
        return memo.built[job]


async def fetch_document(plain: Backend) -> bytes:
    from controlplane.openapi import fetch

    try:
        return await asyncio.to_thread(pack_document, *await fetch(plain))
    except UserError as error:
        raise UserError(secret_fields.scrub(str(error), plain)) from None


def id_of(change_blob: str) -> str:
    return change_blob[:12]


def _under_review(draft: Draft, name: str, change_id: str) -> Mount:
    """The backend's mount, if the change that waits there is the one that the admin read."""
    mount = draft.base.mount(name)
    if not mount.pending_change:
        raise FailedPrecondition(f"No change to {name} waits for review.")
    if not change_id:
        raise UserError(f"Give the id of the change that you read. `toolway changes {name}` shows both.")
    if change_id != id_of(mount.pending_change):
        raise Aborted(f"{name} has changed again. Read its new change, {id_of(mount.pending_change)}.")
    return mount


def _has_patterns(snapshot: Snapshot) -> bool:
    has_exclusions = any(toolset.exclude for toolset in snapshot.toolsets.values())
    return has_exclusions or any(held_back(rule) for _, rule in resources(snapshot))


def _check_patterns(state: State, backend: str, encoded: bytes) -> None:
    """Does for a server's first list what an apply does where it knows the tools."""
    catalog = decode_catalog(encoded)
    for miss in (
        missed_in(state.snapshot(), backend, catalog) if catalog.tools and not catalog.per_user else ()
    ):
        touched = filter(Pattern(miss.text, loose=True).touches, state.backends)
        others = {name: state.catalogs.get(state.mount(name).catalog) for name in touched}
        if Offer({name: decode_catalog(blob) for name, blob in others.items() if blob}).lacks(miss.text):
            kind, _, name = miss.title.partition("/")
            raise Misspelt(miss, state.tables[kind][name].etag)


def _install(draft: Draft, mount: Mount, built: Built, inputs: str) -> None:
    mount.catalog, mount.names = draft.add_blob(built.catalog), draft.add_blob(built.names)
    mount.inputs, mount.tools = inputs, built.tools
    mount.skipped[:] = built.skipped
    mount.pending_source = mount.pending_change = ""


def _settings(backend: Backend) -> tuple[bytes, str]:
    """What the compiler is told of a backend, and a hash that changes whenever its output might."""
    shaping = secret_fields.blanked(backend)
    for name in KEEP_CATALOG:
        shaping.ClearField(name)  # type: ignore[arg-type]
    inputs = blobs.digest_of(VERSION.encode() + shaping.SerializeToString(deterministic=True))
    # A client certificate shapes no tool, but a refresh must know of it to keep it from a new origin.
    if backend.tls.HasField("cert"):
        shaping.tls.cert.SetInParent()
    return shaping.SerializeToString(deterministic=True), inputs
