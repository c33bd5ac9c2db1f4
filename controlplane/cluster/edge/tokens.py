"""The WorkerTokens service. Tokens are stored as hashes, outside config versions."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import anyio
from google.protobuf.empty_pb2 import Empty

from controlplane.api.auth import Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import OWNER, VIEWER
from controlplane.errors import AlreadyExists, NotFound, Unauthenticated
from controlplane.state.validation import ENDPOINT_NAME
from controlplane.store import Conflict, Entry, Store, follow
from toolway.errors import UserError
from toolway.identity import hash_key
from toolway.secrets.worker_tokens import edge_of, name_of, new_token
from toolway.v1 import worker_tokens_pb2 as pb
from toolway.v1.status_pb2 import Member

PREFIX = "worker-tokens/"
# Every member that holds the token repeats its labels in the cluster's roster.
MAX_LABEL_BYTES = 1024
_UNKNOWN = "This worker token is unknown or was revoked. Make another with `toolway worker-tokens create`."


def revived(held: Mapping[str, bytes], entries: Mapping[str, bytes]) -> Iterator[str]:
    """Each token among a backup's `entries` that the store has since revoked."""
    for key, value in sorted(entries.items()):
        if key.startswith(PREFIX) and held.get(key) != value:
            yield f"the worker token {key.removeprefix(PREFIX)}"


class Roster(Protocol):
    """The cluster's members, whom it tells of the tokens that stand."""

    members: dict[str, Member]

    def set_worker_tokens(self, tokens: Iterable[pb.WorkerToken]) -> None: ...


class WorkerTokens:
    def __init__(self, store: Store, cluster: Roster) -> None:
        self._store, self._cluster = store, cluster
        # By name.
        self._tokens: dict[str, pb.WorkerToken] = {}
        # A member that joined before this would hear that no token stands, and end its links.
        self.loaded = asyncio.Event()
        # Each gRPC call that runs under a token.
        self._running: dict[anyio.CancelScope, pb.WorkerToken] = {}

    def methods(self) -> dict[str, Method]:
        return {
            "CreateWorkerToken": Method(self._create, [OWNER]),
            "ListWorkerTokens": Method(self._list, [VIEWER]),
            "RevokeWorkerToken": Method(self._revoke, [OWNER]),
        }

    async def run(self) -> None:
        await follow(self._store, PREFIX, self._receive)

    async def find(self, token: str) -> pb.WorkerToken:
        name = name_of(edge_of(token))
        found = self._tokens.get(name)
        if not _is(found, token) and ENDPOINT_NAME.fullmatch(name):
            # It may be so new that this plane has yet to hear of it.
            entry = await self._store.get(PREFIX + name)
            found = pb.WorkerToken.FromString(entry.value) if entry else None
        if not (found and _is(found, token)):
            raise Unauthenticated(_UNKNOWN)
        return found

    @contextlib.contextmanager
    def while_valid(self, token: pb.WorkerToken) -> Iterator[None]:
        """Ends the work of the block, such as a stream, when the token is revoked."""
        with anyio.CancelScope() as scope:
            self._running[scope] = token
            try:
                yield
            finally:
                del self._running[scope]
        if scope.cancelled_caught:
            raise Unauthenticated(_UNKNOWN)

    def _receive(self, entries: list[Entry], whole: bool) -> None:
        if whole:
            self._tokens = {}
        for entry in entries:
            if entry.deleted:
                self._tokens.pop(entry.key.removeprefix(PREFIX), None)
            else:
                self._tokens[entry.key.removeprefix(PREFIX)] = pb.WorkerToken.FromString(entry.value)
        named = {entry.key.removeprefix(PREFIX) for entry in entries}
        for scope, token in self._running.items():
            if (whole or token.name in named) and self._tokens.get(token.name) != token:
                scope.cancel()
        self._cluster.set_worker_tokens(self._tokens.values())
        self.loaded.set()

    async def _create(self, request: pb.WorkerToken, call: RpcCall) -> pb.WorkerToken:
        call.name = key = _key(request.name)
        made = pb.WorkerToken(name=request.name, labels=request.labels)
        if not made.labels:
            raise UserError("A worker token needs a label, such as site=lab, for backends to select.")
        if not all(label and value for label, value in made.labels.items()):
            raise UserError("Each label needs a name and a value.")
        if made.ByteSize() > MAX_LABEL_BYTES:
            raise UserError(f"A token's labels may have {MAX_LABEL_BYTES} bytes in all.")
        call.details["labels"] = dict(made.labels)
        token = new_token(made.name)
        made.id, made.hash = edge_of(token), hash_key(token)
        made.create_time.FromSeconds(int(time.time()))
        value = made.SerializeToString()
        try:
            await self._store.commit({key: 0}, {key: value})
        except Conflict:
            # After a lost reply from the store, the write that came first was this one.
            if (entry := await self._store.get(key)) is None or entry.value != value:
                raise AlreadyExists(
                    f"There is a worker token {made.name} already. Revoke it, or choose another name."
                ) from None
        made.token, made.hash = token, b""
        return made

    async def _list(self, request: pb.ListWorkerTokensRequest, call: RpcCall) -> pb.ListWorkerTokensResponse:
        stored = {entry.key: entry.value for entry in (await self._store.scan(PREFIX))[1]}
        shown, page_token = page(list(stored), request.page_size, request.page_token)
        tokens = [pb.WorkerToken.FromString(stored[key]) for key in shown]
        for token in tokens:
            token.hash, token.workers = (
                b"",
                sum(member.edge == token.id for member in self._cluster.members.values()),
            )
        return pb.ListWorkerTokensResponse(worker_tokens=tokens, next_page_token=page_token)

    async def _revoke(self, request: pb.RevokeWorkerTokenRequest, call: RpcCall) -> Empty:
        call.name = key = _key(request.name)
        if await self._store.get(key) is None:
            raise NotFound(f"There is no worker token {request.name}.")
        await self._store.commit({}, {}, [key])
        return Empty()


def _key(name: str) -> str:
    if not ENDPOINT_NAME.fullmatch(name):
        raise UserError(
            "A worker token's name has up to 32 lower-case letters, digits and hyphens, "
            "and starts with a letter."
        )
    return PREFIX + name


def _is(stored: pb.WorkerToken | None, token: str) -> bool:
    return stored is not None and hmac.compare_digest(stored.hash, hash_key(token))
