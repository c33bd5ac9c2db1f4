"""Users' own credentials, as this worker holds them.

The control plane is asked once for each, and then says when one changes. While it cannot be
reached, those that are held go on working.
"""

import contextlib
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import msgspec
from google.protobuf.empty_pb2 import Empty

from dataplane.background import spawn
from dataplane.credentials.base import Authorization
from dataplane.errors import BackendError
from toolway.caching import remember
from toolway.cluster.link import ControlLink, watch
from toolway.oauth.per_user import Grant
from toolway.v1.credentials_pb2 import UserCredential, UserCredentialName
from toolway.v1.credentials_pb2_grpc import CredentialsStub

# A call is waiting, so a control plane that is frozen must fail soon.
RPC_SECONDS = 3
# Bounds memory. One that was dropped is fetched again.
MAX_GRANTS = 100_000

# A backend and a subject.
Key = tuple[str, str]


class Outdated(Exception):
    """Someone else wrote first."""


class Standing(enum.Enum):
    """Each value tells a model of it."""

    CONNECTED = ""
    ABSENT = "The user must connect their {name} account first."
    ENDED = "The user's sign-in at {name} has expired or was revoked, so they must connect again."
    REJECTED = "{name} rejected the user's {what} (HTTP status 401), so they must connect again."


@dataclass(slots=True, eq=False)
class Held:
    grant: Grant | None
    revision: int
    # From then on it may have changed, and the control plane is asked again.
    check: float = math.inf
    # The control plane has said that it did change.
    is_outdated: bool = False
    # The store did not answer when it was last asked, so no call waits for it.
    is_unconfirmed: bool = False
    # The backend answered 401 to it.
    rejected: bool = False
    # Until then a 401 is not taken as a reason for a new token.
    trusted_until: float = 0
    # Until then a renewal that is due is not tried again.
    rest_until: float = 0
    # The server refused the last renewal with this. It is repeated until `refused_until`.
    refusal: BackendError | None = None
    refused_until: float = 0
    # Without a grant: why the user must connect.
    standing: Standing = Standing.ABSENT
    # What a source made of it, and that source.
    authorization: Authorization | None = None
    source: object = None


class Grants:
    """Its methods raise BackendError if the control plane or its store does not answer."""

    def __init__(
        self,
        control: ControlLink,
        on_removed: Callable[[str, str], None],
        on_stored: Callable[[str, str], None],
    ) -> None:
        self.held: dict[Key, Held] = {}
        self._control, self._on_removed, self._on_stored = control, on_removed, on_stored
        # For each request in flight, the latest revision that its key was meanwhile said to have.
        self._heard: dict[Key, list[list[float]]] = {}

    async def get(self, key: Key, pending: bool = False) -> Held:
        name = UserCredentialName(backend=key[0], subject=key[1], pending=pending)
        return await self._call("GetUserCredential", name, key, pending)

    async def put(self, key: Key, grant: Grant | None, revision: int, pending: bool = False) -> Held:
        """None deletes. Raises Outdated unless the stored one is at `revision`."""
        name = UserCredentialName(backend=key[0], subject=key[1], pending=pending)
        request = UserCredential(
            name=name, revision=revision, grant=msgspec.msgpack.encode(grant) if grant else b""
        )
        return await self._call("PutUserCredential", request, key, pending)

    async def replace(self, key: Key, grant: Grant | None) -> Grant | None:
        """Writes over whatever is stored, and gives that."""
        while True:
            old = await self.get(key)
            try:
                await self.put(key, grant, old.revision)
            except Outdated:
                continue
            if grant:
                self._on_stored(*key)
            return old.grant

    async def _call(self, method: str, request: object, key: Key, pending: bool) -> Held:
        heard = [0.0]
        self._heard.setdefault(key, []).append(heard)
        try:
            call = getattr(CredentialsStub(self._control.channel), method)
            reply: UserCredential = await call(request, metadata=self._control.metadata, timeout=RPC_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                raise Outdated from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise BackendError(f"The credential was not stored. {error.details()}", sent=False) from None
            raise BackendError("The store of users' credentials cannot be reached.", sent=False) from None
        finally:
            self._heard[key] = [other for other in self._heard[key] if other is not heard]
            if not self._heard[key]:
                del self._heard[key]
        grant = msgspec.msgpack.decode(reply.grant, type=Grant) if reply.grant else None
        held, old = Held(grant, reply.revision), self.held.get(key)
        if pending:
            return held
        if grant is None:
            self._drop(key)
            return held
        if old and old.check and old.revision > held.revision:
            # A later reply overtook this one.
            return held
        if old and old.revision == held.revision:
            # It may hold a renewed token that is not stored yet.
            held = old
        elif old and old.grant and old.grant.token == grant.token:
            held.rejected, held.rest_until = old.rejected, old.rest_until
            held.trusted_until = old.trusted_until
        elif old and old.grant and old.grant.id != grant.id:
            self._on_removed(*key)
        held.check = 0 if heard[0] > held.revision else math.inf
        held.is_outdated, held.is_unconfirmed = held.revision < heard[0] < math.inf, False
        return remember(self.held, key, held, MAX_GRANTS)

    def _drop(self, key: Key) -> None:
        if self.held.pop(key, None):
            self._on_removed(*key)

    async def watch(self) -> None:
        link = self._control
        await watch(
            link,
            lambda: CredentialsStub(link.channel).WatchUserCredentials(Empty(), metadata=link.metadata),
            self._changed,
        )

    def _changed(self, change: UserCredential) -> None:
        if not change.HasField("name"):
            for one in self.held.values():
                one.check = 0
            for waiting in self._heard.values():
                for heard in waiting:
                    heard[0] = math.inf
            return
        key = change.name.backend, change.name.subject
        for heard in self._heard.get(key, ()):
            heard[0] = max(heard[0], change.revision)
        if (held := self.held.get(key)) and change.revision > held.revision:
            held.check, held.is_outdated = 0, True
            if change.update_time:
                spawn(self._reload(key))
            else:
                self._drop(key)
        elif change.update_time and not held:
            self._on_stored(*key)

    async def _reload(self, key: Key) -> None:
        """At once, so that sessions under a replaced account end now and not during the next call."""
        with contextlib.suppress(BackendError):
            await self.get(key)
