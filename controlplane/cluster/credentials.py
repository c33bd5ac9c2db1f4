"""Users' own backend credentials: stored encrypted, outside config versions, and given only to workers."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from urllib.parse import quote, unquote

import anyio
import msgspec
from google.protobuf.empty_pb2 import Empty

from controlplane.api.auth import ADMIN, CLUSTER, READ_ONLY, Method, RpcCall
from controlplane.api.paging import page
from controlplane.errors import Aborted, FailedPrecondition, NotFound
from controlplane.state.repository import Repository
from controlplane.state.version import State
from controlplane.store import MAX_OPERATIONS, Conflict, Entry, Unavailable, follow
from toolway.catalog import load_catalog
from toolway.errors import UserError
from toolway.oauth.per_user import CONNECT_SECONDS, STORED_KINDS, Grant, clean_secret, kind_of, origins_of
from toolway.secrets.sealing import BadSeal
from toolway.v1 import credentials_pb2 as pb

PREFIX = "credentials/"
# How long a credential outlives its backend or subject, so that a mistaken prune costs users nothing.
KEEP_SECONDS = 30 * 24 * 3600
SWEEP_SECONDS = 600
# Far above two JWTs, and far below what the store takes in one write.
MAX_GRANT_BYTES = 128 * 1024
# A worker that falls this far behind is told to doubt all that it holds instead.
MAX_UNSENT_CHANGES = 10_000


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


class CredentialsService:
    """A stored value is a `UserCredential` whose grant is sealed for its own key, so none can be swapped."""

    def __init__(self, config: Repository, clock: Callable[[], float] = time.time) -> None:
        self._config, self._store, self._clock = config, config.store, clock
        self._watchers: set[asyncio.Queue[pb.UserCredential]] = set()

    def methods(self) -> dict[str, Method]:
        return {
            "GetUserCredential": Method(lambda name, _: self.get(name), [CLUSTER]),
            "PutUserCredential": Method(self._put, [CLUSTER]),
            "WatchUserCredentials": Method(self._watch, [CLUSTER]),
            "ListUserCredentials": Method(self._list, [ADMIN, READ_ONLY]),
            "SetUserSecret": Method(self._set_secret, [ADMIN]),
            "RevokeUserCredentials": Method(self._revoke, [ADMIN]),
        }

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, self._store, PREFIX, self._tell)
            while True:
                with contextlib.suppress(Unavailable):
                    await self.sweep()
                await asyncio.sleep(SWEEP_SECONDS)

    async def get(self, name: pb.UserCredentialName) -> pb.UserCredential:
        entry = await self._store.get(_key(name))
        if entry is None:
            return pb.UserCredential(name=name)
        stored = pb.UserCredential.FromString(entry.value)
        stored.name.CopyFrom(name)
        stored.revision = entry.revision
        if self._is_over(stored):
            stored.grant = b""
            return stored
        state = self._config.state
        if not state.ring.is_current(stored.grant):
            # Another plane may have sealed it under a key that this one has yet to hear of.
            state = await self._config.latest()
        try:
            stored.grant = state.ring.open(stored.grant, entry.key.encode())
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
            wanted = backend is not None and kind_of(backend) in STORED_KINDS and _exists(state, name.subject)
            stored.name.pending = name.pending
            with contextlib.suppress(Conflict, BadSeal):
                if self._is_over(stored):
                    await self._store.commit({entry.key: entry.revision}, {}, [entry.key])
                elif wanted == bool(stored.orphan_time) or not state.ring.is_current(stored.grant):
                    stored.grant = state.ring.open(stored.grant, entry.key.encode())
                    # A write now would make the worker that is refreshing it lose the new token.
                    if wanted and msgspec.msgpack.decode(stored.grant, type=Grant).claimed_until:
                        continue
                    stored.orphan_time = 0 if wanted else stored.orphan_time or int(self._clock())
                    await self._write(entry.key, stored, {entry.key: entry.revision})

    def _is_over(self, stored: pb.UserCredential) -> bool:
        if stored.name.pending:
            return self._clock() > stored.update_time + CONNECT_SECONDS
        return 0 < stored.orphan_time < self._clock() - KEEP_SECONDS

    async def _write(self, key: str, credential: pb.UserCredential, expect: dict[str, int]) -> int:
        stored = pb.UserCredential(
            grant=self._config.state.ring.seal(credential.grant, key.encode()),
            update_time=credential.update_time,
            orphan_time=credential.orphan_time,
        )
        return await self._store.commit(expect, {key: stored.SerializeToString()})

    async def _put(self, request: pb.UserCredential, call: RpcCall) -> pb.UserCredential:
        key = _key(request.name)
        if len(request.grant) > MAX_GRANT_BYTES:
            raise UserError(f"A credential holds at most {MAX_GRANT_BYTES} bytes.")
        expect = {key: request.revision}
        request.update_time, request.orphan_time = int(self._clock()), 0
        try:
            if request.grant:
                request.revision = await self._write(key, request, expect)
            else:
                await self._store.commit(expect, {}, [key])
                request.revision = 0
        except Conflict:
            # After a lost reply from the store, the write that came first was this one.
            if (stored := await self.get(request.name)).grant == request.grant:
                return stored
            raise Aborted("The credential changed meanwhile.") from None
        return request

    async def _watch(self, _: Empty, call: RpcCall) -> None:
        changes: asyncio.Queue[pb.UserCredential] = asyncio.Queue()
        self._watchers.add(changes)
        try:
            await call.context.write(pb.UserCredential())
            while True:
                await call.context.write(await changes.get())
        finally:
            self._watchers.discard(changes)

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
        await self._write(_key(name), credential, {})
        return Empty()

    async def _revoke(self, name: pb.UserCredentialName, call: RpcCall) -> pb.RevokeUserCredentialsResponse:
        call.name = f"credentials/{name.backend or '*'}/{name.subject or '*'}"
        if not name.backend and not name.subject:
            raise UserError("Name a backend, a subject or both.")
        keys = [entry.key for entry in await self._matching(name.backend, name.subject)]
        for at in range(0, len(keys), MAX_OPERATIONS):
            await self._store.commit({}, {}, keys[at : at + MAX_OPERATIONS])
        return pb.RevokeUserCredentialsResponse(revoked=sum(not _name(key).pending for key in keys))
