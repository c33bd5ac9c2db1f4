"""Opens connections to a backend: finds the transport and revision of each replica, and remembers them."""

from typing import NamedTuple, Protocol

from dataplane.backends.mcp.connections.base import Connection, ConnectionOwner
from dataplane.backends.mcp.connections.negotiation import Greeting, Route, routes
from dataplane.backends.mcp.connections.process_pool import ProcessPool, Tenant
from dataplane.backends.mcp.connections.sse import SseConnection
from dataplane.backends.mcp.connections.stdio import StdioConnection
from dataplane.backends.mcp.connections.streamable import StreamableConnection
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.errors import Unauthorized, Unreachable
from dataplane.background import spawn
from dataplane.errors import INVALID_PARAMS, BackendError, RpcError
from dataplane.protocol.exchange import Binding, ClientProfile
from dataplane.protocol.revisions import MODERN, is_modern
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_PROTOCOL

# Old stdio servers meet `server/discover` with silence. This is long enough for a slow one to start.
SILENT_PROBE_SECONDS = 8.0


class Opener(ConnectionOwner, Tenant, Protocol):
    """The session that a connection is opened for."""


class Finding(NamedTuple):
    route: Route
    stateful: bool


class Connector:
    def __init__(self, config: Backend, outbound: OutboundClient) -> None:
        self._config, self._outbound = config, outbound
        self.children = ProcessPool(config, outbound.clock) if config.command else None
        self._last_failure = BackendError("", sent=False)
        # By replica, and by whether the caller is modern.
        self._findings: dict[tuple[str, bool], Finding] = {}
        # Whether serving a caller takes a session, by whether the caller is modern.
        self._stateful: dict[bool, bool] = {}
        if config.command or config.transport == "sse" or config.revision == MODERN:
            self._stateful = dict.fromkeys((False, True), bool(config.command) or config.revision != MODERN)

    def stateful(self, client: ClientProfile) -> bool | None:
        return self._stateful.get(is_modern(client.revision))

    def forget(self, replica: str) -> None:
        for modern in (False, True):
            self._findings.pop((replica, modern), None)

    def reattach(self, owner: ConnectionOwner, binding: Binding) -> Connection:
        connection = StreamableConnection(owner, Route.LEGACY, binding.replica, self._outbound)
        connection.greeting = Greeting(binding.revision, {"logging": {}}, {}, "")
        connection.attach(binding.session_id)
        return connection

    async def open(self, owner: Opener, replica: str) -> Connection:
        if self.children:
            await self.children.wait_out(self.children.backoff, self._last_failure)
        modern = is_modern(owner.client.revision)
        known = self._findings.get((replica, modern))
        order = routes(self._config, owner.client, known.route if known else None)
        refusals: dict[Route, BaseException] = {}
        for at, route in enumerate(order):
            connection = await self._new(owner, route, replica)
            hurried = route is Route.MODERN and route in order[at + 1 :] and not known
            try:
                async with self._outbound.clock.timeout(SILENT_PROBE_SECONDS if hurried else None):
                    await connection.greet(self._config.revision)
            except BaseException as error:
                spawn(connection.close())
                # What one caller declared must not change how the others are served.
                callers_fault = isinstance(error, RpcError) and error.code == INVALID_PARAMS and owner.caller
                if not _blames_route(error) or (callers_fault and known and route is known.route):
                    raise
                refusals[route] = error
            else:
                self._learn(replica, modern, connection)
                return connection
        raise self._give_up(refusals)

    async def _new(self, owner: Opener, route: Route, replica: str) -> Connection:
        if self.children:
            return await self.children.start(owner, lambda: StdioConnection(owner, route, self._config))
        if route is Route.SSE:
            return SseConnection(owner, replica, self._outbound)
        return StreamableConnection(owner, route, replica, self._outbound)

    def _learn(self, replica: str, modern: bool, connection: Connection) -> None:
        if self.children:
            self.children.backoff.reset()
        # A replica that does not speak the caller's era speaks only the other, to callers of both.
        # One that knows no revision as new as the caller's does not know the modern one either.
        outdated = connection.greeting.revision < connection.owner.client.revision
        for era in {modern, connection.modern, outdated or modern}:
            self._findings[replica, era] = Finding(connection.route, connection.stateful)
            self._stateful[era] = any(
                found.stateful for key, found in self._findings.items() if key[1] == era
            )

    def _give_up(self, refusals: dict[Route, BaseException]) -> BackendError:
        texts = {route: str(error) or "No answer" for route, error in refusals.items()}
        reason, *others = set(texts.values())
        if others:
            tried = "; ".join(f"{route.value}: {text}" for route, text in texts.items())
            reason = f"The backend does not answer as an MCP server. {tried}"
        if self.children:
            self.children.backoff.fail()
        # A wrong route is refused in the protocol. A refusal of any other kind is the likelier cause.
        kinds = (error.kind for error in refusals.values() if isinstance(error, BackendError))
        kind = next((kind for kind in kinds if kind != ERROR_KIND_PROTOCOL), ERROR_KIND_PROTOCOL)
        self._last_failure = Unreachable(reason, sent=False, kind=kind)
        return self._last_failure


def _blames_route(error: BaseException) -> bool:
    """Old servers refuse a probe in every possible way. An outage or a bad credential says nothing."""
    return isinstance(error, BackendError | RpcError | TimeoutError) and not isinstance(
        error, Unreachable | Unauthorized
    )
