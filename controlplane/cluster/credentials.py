"""Users' own backend credentials: stored encrypted, outside config versions, and given only to workers.

A credential is stored under its subject's name, which may later be given to someone else. So it also records
its holder: for an identity, when it was created and its keys; for a JWT, its issuer's URL. A subject that
matches none of these gets no credential. Thus a key can be rotated, and an identity that was pruned by
mistake finds its credentials again when it returns with the same key.
"""

import asyncio
import contextlib
import hashlib
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote, unquote

import anyio
import msgspec
from google.protobuf.empty_pb2 import Empty

from controlplane.api.auth import CLUSTER, EDGE, Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import OWNER, VIEWER
from controlplane.cluster.edge.claims import check_backend, has_backend, writer_of
from controlplane.errors import Aborted, Exhausted, FailedPrecondition, NotFound
from controlplane.state.repository import Repository
from controlplane.state.version import State
from controlplane.store import MAX_OPERATIONS, Conflict, Entry, Unavailable, follow
from controlplane.store.write_budget import RECORDS, WriteBudget
from toolway.catalog import load_catalog
from toolway.errors import UserError
from toolway.identity.keys import keys_of
from toolway.oauth.per_user import CONNECT_SECONDS, STORED_KINDS, Grant, clean_secret, kind_of, origins_of
from toolway.secrets.sealing import BadSeal
from toolway.v1 import credentials_pb2 as pb
from toolway.v1.worker_tokens_pb2 import WorkerToken

PREFIX = "credentials/"
# How long a credential outlives its backend or subject, so that a mistaken prune costs users nothing.
KEEP_SECONDS = 30 * 24 * 3600
SWEEP_SECONDS = 600
# A change to identities or issuers brings the next sweep forward, but a stream of them leaves this pause.
SWEEP_PAUSE_SECONDS = 5
# Far above two JWTs, and far below what the store takes in one write.
MAX_GRANT_BYTES = 128 * 1024
# What the holders of a worker token can make the store hold for their backends: some 30,000 credentials.
MAX_SITE_BYTES = 64 * 1024 * 1024
# A worker that falls this far behind is told to doubt all that it holds instead.
MAX_UNSENT_CHANGES = 10_000
# The holder of a credential whose subject was gone before its holder could be recorded.
_NOBODY = b"nobody"


def _key(name: pb.UserCredentialName) -> str:
    if not name.backend or not name.subject:
        raise UserError("Name both a backend and a subject.")
    return (
        f"{PREFIX}{quote(name.backend, safe='')}/{quote(name.subject, safe='')}" + "/pending" * name.pending
    )


def _name(key: str) -> pb.UserCredentialName:
    backend, subject, *pending = key.removeprefix(PREFIX).split("/")
    return pb.UserCredentialName(backend=unquote(backend), subject=unquote(subject), pending=bool(pending))


def _subject(state: State, subject: str) -> str:
    return f"identity:{subject}" if subject in state.tables["identities"] else subject


def _exists(state: State, subject: str) -> bool:
    kind, _, name = subject.partition(":")
    issuer, _, user = name.partition("/")
    if kind == "jwt":
        return issuer in state.tables["issuers"] and user not in ("", "*")
    return kind == "identity" and name in state.tables["identities"]


def _holder(state: State, subject: str) -> list[bytes]:
    """What tells the subject from another of the same name. Empty if it does not exist."""
    if not _exists(state, subject):
        return []
    kind, _, name = subject.partition(":")
    if kind == "jwt":
        issuer = state.tables["issuers"][name.partition("/")[0]]
        marks = [f"{issuer.url} {issuer.subject_claim or 'sub'}".encode()]
    else:
        identity = state.tables["identities"][name]
        marks = [b"%d" % identity.metadata.create_time.ToNanoseconds(), *dict(keys_of(identity))]
    return [hashlib.sha256(mark).digest()[:16] for mark in marks]


def _is_anothers(stored: pb.UserCredential, holder: list[bytes]) -> bool:
    return bool(holder and stored.holder) and set(holder).isdisjoint(stored.holder)


def revived(
    current: State, held: Mapping[str, bytes], restored: State, entries: Mapping[str, bytes]
) -> Iterator[str]:
    """Each credential among a backup's `entries` that the store has since deleted or replaced."""

    def grant_id(state: State, key: str, value: bytes) -> str:
        with contextlib.suppress(BadSeal):
            grant = state.ring.open(pb.UserCredential.FromString(value).grant, key.encode())
            return msgspec.msgpack.decode(grant, type=Grant).id
        return ""

    for key, value in sorted(entries.items()):
        if not key.startswith(PREFIX) or (name := _name(key)).pending or held.get(key) == value:
            continue
        if key not in held or grant_id(current, key, held[key]) != grant_id(restored, key, value):
            yield f"the credential of {name.subject} at {name.backend}"


class CredentialsService:
    """A stored value is a `UserCredential` whose grant is sealed for its own key, so none can be swapped."""

    def __init__(self, config: Repository, clock: Callable[[], float] = time.time) -> None:
        self._config, self._store, self._clock = config, config.store, clock
        self._watchers: set[asyncio.Queue[pb.UserCredential]] = set()
        self._sweep_due = asyncio.Event()
        # By backend and key, the room that each credential takes in the store.
        self._sizes: dict[str, dict[str, int]] = {}
        self._budget = WriteBudget(RECORDS)

    def methods(self) -> dict[str, Method]:
        return {
            "GetUserCredential": Method(self._get, [CLUSTER, EDGE]),
            "PutUserCredential": Method(self._put, [CLUSTER, EDGE]),
            "WatchUserCredentials": Method(self._watch, [CLUSTER, EDGE]),
            "ListUserCredentials": Method(self._list, [VIEWER]),
            "SetUserSecret": Method(self._set_secret, [OWNER]),
            "RevokeUserCredentials": Method(self._revoke, [OWNER]),
        }

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, self._store, PREFIX, self._receive)
            tasks.start_soon(self._follow_holders)
            while True:
                self._sweep_due.clear()
                with contextlib.suppress(Unavailable):
                    await self.sweep()
                await asyncio.sleep(SWEEP_PAUSE_SECONDS)
                with anyio.move_on_after(SWEEP_SECONDS):
                    await self._sweep_due.wait()

    async def _follow_holders(self) -> None:
        """Workers keep credentials by name, so they must doubt them once a name may mean someone else."""
        before = self._config.state
        while True:
            await self._config.changed.until(lambda: self._config.state is not before)  # noqa: B023
            for table, _, old, new in self._config.state.changes_since(before):
                if table in ("identities", "issuers"):
                    self._sweep_due.set()
                    if table == "issuers" or not (
                        old and new and old.metadata.create_time == new.metadata.create_time
                    ):
                        self._tell([], True)
                        break
            before = self._config.state

    async def _get(self, name: pb.UserCredentialName, call: RpcCall) -> pb.UserCredential:
        check_backend(name.backend, call.edge, self._config.state)
        return await self.get(name)

    async def get(self, name: pb.UserCredentialName) -> pb.UserCredential:
        entry = await self._store.get(_key(name))
        if entry is None:
            return pb.UserCredential(name=name)
        stored = pb.UserCredential.FromString(entry.value)
        stored.name.CopyFrom(name)
        stored.revision = entry.revision
        state = self._config.state
        if not state.ring.is_current(stored.grant) or _is_anothers(stored, _holder(state, name.subject)):
            # Another plane may have stored it under a config that this one has yet to hear of.
            state = await self._config.latest()
        is_void = self._is_over(stored) or _is_anothers(stored, _holder(state, name.subject))
        stored.ClearField("holder")
        try:
            stored.grant = b"" if is_void else state.ring.open(stored.grant, entry.key.encode())
        except BadSeal:
            stored.grant = b""
        return stored

    async def sweep(self) -> None:
        """Deletes what is over, notes what lost its backend or subject, and seals under the current key."""
        state = await self._config.latest()
        for entry in (await self._store.scan(PREFIX))[1]:
            await asyncio.sleep(0)
            stored, name = pb.UserCredential.FromString(entry.value), _name(entry.key)
            backend = state.backends.get(name.backend)
            holder = _holder(state, name.subject)
            is_held = bool(holder) and not _is_anothers(stored, holder)
            wanted = backend is not None and kind_of(backend) in STORED_KINDS and is_held
            holder = holder if is_held else list(stored.holder) or [_NOBODY]
            stored.name.pending = name.pending
            with contextlib.suppress(Conflict, BadSeal):
                if self._is_over(stored):
                    await self._store.commit({entry.key: entry.revision}, {}, [entry.key])
                elif (
                    wanted == bool(stored.orphan_time)
                    or holder != stored.holder
                    or not state.ring.is_current(stored.grant)
                ):
                    stored.grant = state.ring.open(stored.grant, entry.key.encode())
                    # A write now would make the worker that is refreshing it lose the new token.
                    if wanted and msgspec.msgpack.decode(stored.grant, type=Grant).claimed_until:
                        continue
                    stored.orphan_time = 0 if wanted else stored.orphan_time or int(self._clock())
                    await self._write(entry.key, stored, {entry.key: entry.revision}, holder)

    def _is_over(self, stored: pb.UserCredential) -> bool:
        if stored.name.pending:
            return self._clock() > stored.update_time + CONNECT_SECONDS
        return 0 < stored.orphan_time < self._clock() - KEEP_SECONDS

    async def _write(
        self, key: str, credential: pb.UserCredential, expect: dict[str, int], holder: list[bytes]
    ) -> int:
        stored = pb.UserCredential(
            grant=self._config.state.ring.seal(credential.grant, key.encode()),
            update_time=credential.update_time,
            orphan_time=credential.orphan_time,
            holder=holder,
        )
        return await self._store.commit(expect, {key: stored.SerializeToString()})

    async def _put(self, request: pb.UserCredential, call: RpcCall) -> pb.UserCredential:
        check_backend(request.name.backend, call.edge, self._config.state)
        key = _key(request.name)
        if len(request.grant) > MAX_GRANT_BYTES:
            raise UserError(f"A credential holds at most {MAX_GRANT_BYTES} bytes.")
        if call.edge and request.grant:
            self._admit_edge(call.edge, request, key)
        expect = {key: request.revision}
        request.update_time, request.orphan_time = int(self._clock()), 0
        try:
            if request.grant:
                holder = _holder(await self._config.latest(), request.name.subject) or [_NOBODY]
                request.revision = await self._write(key, request, expect, holder)
            else:
                await self._store.commit(expect, {}, [key])
                request.revision = 0
        except Conflict:
            # After a lost reply from the store, the write that came first was this one.
            if (stored := await self.get(request.name)).grant == request.grant:
                return stored
            raise Aborted("The credential changed meanwhile.") from None
        return request

    def _admit_edge(self, token: WorkerToken, request: pb.UserCredential, key: str) -> None:
        """An edge worker may name any user of an issuer, so nothing else bounds what it stores."""
        size, state = len(key) + len(request.grant), self._config.state
        if size > self._sizes.get(request.name.backend, {}).get(key, 0):
            own = (sizes for backend, sizes in self._sizes.items() if has_backend(backend, token, state))
            if sum(sum(sizes.values()) for sizes in own) + size > MAX_SITE_BYTES:
                raise Exhausted(
                    f"Users' credentials for the backends of one site may take {MAX_SITE_BYTES >> 20} MiB. "
                    "An admin can make room with `toolway credentials revoke`."
                )
        self._budget.charge(writer_of(token.id), size)

    async def _watch(self, _: Empty, call: RpcCall) -> None:
        changes: asyncio.Queue[pb.UserCredential] = asyncio.Queue()
        self._watchers.add(changes)
        try:
            await call.context.write(pb.UserCredential())
            while True:
                change = await changes.get()
                if not change.name.backend or has_backend(change.name.backend, call.edge, self._config.state):
                    await call.context.write(change)
        finally:
            self._watchers.discard(changes)

    def _receive(self, entries: list[Entry], whole: bool) -> None:
        if whole:
            self._sizes = {}
        for entry in entries:
            sizes = self._sizes.setdefault(_name(entry.key).backend, {})
            sizes[entry.key] = len(entry.key) + len(entry.value) + RECORDS.overhead
            if entry.deleted:
                del sizes[entry.key]
        self._tell(entries, whole)

    def _tell(self, entries: list[Entry], whole: bool) -> None:
        changes = [pb.UserCredential()] if whole else []
        for entry in () if whole else entries:
            if not (name := _name(entry.key)).pending:
                written = 0 if entry.deleted else int(self._clock())
                changes.append(pb.UserCredential(name=name, revision=entry.revision, update_time=written))
        for watcher in self._watchers:
            overrun = watcher.qsize() > MAX_UNSENT_CHANGES
            while overrun and not watcher.empty():
                watcher.get_nowait()
            for change in [pb.UserCredential()] if overrun else changes:
                watcher.put_nowait(change)

    async def _matching(self, backend: str, subject: str) -> list[Entry]:
        subject = _subject(await self._config.latest(), subject)
        _, entries = await self._store.scan(PREFIX + (f"{quote(backend, safe='')}/" if backend else ""))
        return [entry for entry in entries if not subject or _name(entry.key).subject == subject]

    async def _list(
        self, request: pb.ListUserCredentialsRequest, call: RpcCall
    ) -> pb.ListUserCredentialsResponse:
        entries = {entry.key: entry for entry in await self._matching(request.backend, request.subject)}
        keys = [key for key in entries if not _name(key).pending]
        shown, token = page(keys, request.page_size, request.page_token)
        response = pb.ListUserCredentialsResponse(next_page_token=token)
        for key in shown:
            stored = pb.UserCredential.FromString(entries[key].value)
            response.credentials.add(
                name=_name(key), update_time=stored.update_time, orphan_time=stored.orphan_time
            )
        return response

    async def _set_secret(self, request: pb.SetUserSecretRequest, call: RpcCall) -> Empty:
        state = await self._config.latest()
        name = pb.UserCredentialName(backend=request.backend, subject=_subject(state, request.subject))
        call.name = f"credentials/{name.backend}/{name.subject}"
        if (backend := state.backends.get(name.backend)) is None:
            raise NotFound(f"There is no backend {name.backend[:100]}.")
        if kind_of(backend) != "user_secret":
            raise FailedPrecondition(f"The backend {backend.name} has no `user_secret` credential.")
        if not _exists(state, name.subject):
            raise NotFound(f"{name.subject[:100]} is not an identity, or jwt:ISSUER/SUB with a known issuer.")
        blob = state.catalogs.get(state.mount(backend.name).catalog)
        grant = Grant(
            id=secrets.token_hex(8),
            token=clean_secret(request.secret.value, backend.credential.user_secret),
            origins=origins_of(backend, next(load_catalog(blob)) if blob else None),
        )
        credential = pb.UserCredential(grant=msgspec.msgpack.encode(grant), update_time=int(self._clock()))
        await self._write(_key(name), credential, {}, _holder(state, name.subject))
        return Empty()

    async def _revoke(self, name: pb.UserCredentialName, call: RpcCall) -> pb.RevokeUserCredentialsResponse:
        call.name = f"credentials/{name.backend or '*'}/{name.subject or '*'}"
        if not name.backend and not name.subject:
            raise UserError("Name a backend, a subject or both.")
        keys = [entry.key for entry in await self._matching(name.backend, name.subject)]
        for at in range(0, len(keys), MAX_OPERATIONS):
            await self._store.commit({}, {}, keys[at : at + MAX_OPERATIONS])
        return pb.RevokeUserCredentialsResponse(revoked=sum(not _name(key).pending for key in keys))
