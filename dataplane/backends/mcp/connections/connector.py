"""Opens connections to a backend: finds the transport and revision of each replica, and remembers them."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from dataplane.backends.mcp.connections.base import Connection, ConnectionOwner
from dataplane.backends.mcp.connections.negotiation import (
    Greeting,
    Route,
    legacy_revisions,
    may_take_older,
    routes,
)
from dataplane.backends.mcp.connections.process_pool import ProcessPool, Tenant
from dataplane.backends.mcp.connections.sse import SseConnection
from dataplane.backends.mcp.connections.stdio import StdioConnection
from dataplane.backends.mcp.connections.streamable import StreamableConnection
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.cookies import CookieJar
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import Unauthorized, Unreachable
from dataplane.background import spawn
from dataplane.credentials import Authorization
from dataplane.errors import INVALID_PARAMS, BackendError, RpcError
from dataplane.protocol.exchange import Binding, ClientProfile
from dataplane.protocol.revisions import MODERN, is_modern
from toolway.backoff import Backoff
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_PROTOCOL

# Old stdio servers meet `server/discover` with silence. This is long enough for a slow one to start.
SILENT_PROBE_SECONDS = 8.0


class Opener(ConnectionOwner, Tenant, Protocol):
    """The session that a connection is opened for."""


class Finding(NamedTuple):
    route: Route
    stateful: bool


@dataclass
class _Starts:
    """How children have fared that get the same environment. One user's bad secret must hold up no other."""

    backoff: Backoff
    users_env: dict[str, str] = field(default_factory=dict, repr=False)
    last_failure: BackendError = field(default_factory=lambda: BackendError("", sent=False))


class Connector:
    def __init__(self, config: Backend, outbound: OutboundClient) -> None:
        self._config, self._outbound = config, outbound
        self.children = ProcessPool(config, outbound.clock) if config.command else None
        self._starts = _Starts(Backoff(outbound.clock.now))
        self._users_starts: WeakKeyDictionary[Authorization, _Starts] = WeakKeyDictionary()
        # By replica, and by whether the caller is modern.
        self._findings: dict[tuple[str, bool], Finding] = {}
        # For a replica that refuses newer revisions, the one that it took.
        self._newest: dict[str, str] = {}
        # Whether serving a caller takes a session, by whether the caller is modern.
        self._stateful: dict[bool, bool] = {}
        if config.command or config.transport == "sse" or config.revision == MODERN:
            self._stateful = dict.fromkeys((False, True), bool(config.command) or config.revision != MODERN)

    def stateful(self, client: ClientProfile) -> bool | None:
        return self._stateful.get(is_modern(client.revision))

    def forget(self, replica: str) -> None:
        self._newest.pop(replica, None)
        for modern in (False, True):
            self._findings.pop((replica, modern), None)

    def reattach(self, owner: ConnectionOwner, binding: Binding) -> Connection:
        connection = StreamableConnection(owner, Route.LEGACY, binding.replica, self._outbound)
        connection.greeting = Greeting(binding.revision, {"logging": {}}, {}, "")
        connection.attach(binding.session_id, CookieJar(binding.cookies))
        return connection

    async def open(self, owner: Opener, replica: str, deadline: Deadline) -> Connection:
        starts = await self._starts_for(owner)
        if self.children:
            await self.children.wait_out(starts.backoff, starts.last_failure)
        modern = is_modern(owner.client.revision)
        known = self._findings.get((replica, modern))
        order = routes(self._config, owner.client, known.route if known else None)
        refusals: dict[Route, BaseException] = {}
        for at, route in enumerate(order):
            hurried = route is Route.MODERN and route in order[at + 1 :] and not known
            try:
                connection = await self._greeted(owner, route, replica, hurried, deadline, starts)
            except (BackendError, RpcError, TimeoutError) as error:
                if isinstance(error, Unreachable | Unauthorized):
                    # Old servers refuse a probe in every possible way, but these say nothing of the route.
                    raise
                if _may_blame_caller(error, owner) and known and route is known.route:
                    raise
                refusals[route] = error
            else:
                starts.backoff.reset()
                self._learn(replica, modern, connection)
                return connection
        raise self._give_up(refusals, starts)

    async def _starts_for(self, owner: Opener) -> _Starts:
        if not (self.children and owner.caller and self._outbound.credentials.per_user):
            return self._starts
        own = await self._outbound.credentials.authorization(owner.caller)
        return self._users_starts.setdefault(own, _Starts(Backoff(self._outbound.clock.now), own.env))

    async def _greeted(
        self, owner: Opener, route: Route, replica: str, hurried: bool, deadline: Deadline, starts: _Starts
    ) -> Connection:
        """A legacy server that refuses the newest revision is asked for each older one in turn."""
        pinned, newest = self._config.revision, self._newest.get(replica, MODERN)
        revisions = legacy_revisions(owner.client, pinned)
        revisions = [each for each in revisions if each <= newest] or revisions
        refusal: BaseException | None = None
        for revision in revisions:
            connection = await self._new(owner, route, replica, deadline, starts)
            try:
                async with self._outbound.clock.timeout(SILENT_PROBE_SECONDS if hurried else None):
                    await connection.greet(pinned, revision)
            except BaseException as error:
                closing = spawn(connection.close())
                if route is Route.MODERN or connection.greeting.revision or not may_take_older(error):
                    raise
                refusal = refusal or error
                # The next child may need what this one holds, such as a lock.
                await asyncio.shield(closing)
            else:
                if refusal and not _may_blame_caller(refusal, owner):
                    self._newest[replica] = revision
                return connection
        assert refusal
        self._newest.pop(replica, None)
        raise refusal

    async def _new(
        self, owner: Opener, route: Route, replica: str, deadline: Deadline, starts: _Starts
    ) -> Connection:
        if self.children:
            return await self.children.start(
                owner, lambda: StdioConnection(owner, route, self._config, starts.users_env), deadline
            )
        if route is Route.SSE:
            return SseConnection(owner, replica, self._outbound)
        return StreamableConnection(owner, route, replica, self._outbound)

    def _learn(self, replica: str, modern: bool, connection: Connection) -> None:
        # A replica that does not speak the caller's era speaks only the other, to callers of both.
        # One that knows no revision as new as the caller's does not know the modern one either.
        outdated = connection.greeting.revision < connection.owner.client.revision
        for era in {modern, connection.modern, outdated or modern}:
            self._findings[replica, era] = Finding(connection.route, connection.stateful)
            self._stateful[era] = any(
                found.stateful for key, found in self._findings.items() if key[1] == era
            )

    def _give_up(self, refusals: dict[Route, BaseException], starts: _Starts) -> BackendError:
        texts = {route: str(error) or "No answer" for route, error in refusals.items()}
        reason, *others = set(texts.values())
        if others:
            tried = "; ".join(f"{route.value}: {text}" for route, text in texts.items())
            reason = f"The backend does not answer as an MCP server. {tried}"
        starts.backoff.fail()
        # A wrong route is refused in the protocol. A refusal of any other kind is the likelier cause.
        kinds = (error.kind for error in refusals.values() if isinstance(error, BackendError))
        kind = next((kind for kind in kinds if kind != ERROR_KIND_PROTOCOL), ERROR_KIND_PROTOCOL)
        if starts.users_env:
            reason += ". It runs with the user's own secret, and its connect tool gives a link to change that"
        starts.last_failure = (BackendError if starts.users_env else Unreachable)(
            reason, sent=False, kind=kind
        )
        return starts.last_failure


def _may_blame_caller(error: BaseException, owner: Opener) -> bool:
    """What one caller declared must not change how the others are served."""
    return isinstance(error, RpcError) and error.code == INVALID_PARAMS and owner.caller is not None
