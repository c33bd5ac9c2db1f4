"""An MCP server as a backend, whatever its transport and revision."""

import asyncio
import functools
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import Raw

from dataplane.backends.mcp.connections.base import Connection
from dataplane.backends.mcp.connections.negotiation import EVERY_CAPABILITY
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mcp.group import SessionGroup
from dataplane.backends.mcp.listing import read_listing
from dataplane.backends.mcp.session import BackendSession, Reply
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import Unreachable
from dataplane.background import spawn
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.exchange import Binding, ClientProfile, Listener, Params
from dataplane.protocol.profile import APP_SETTINGS, APPS
from dataplane.protocol.revisions import LATEST_LEGACY, MODERN, is_modern
from toolway.catalog import Catalog, Listing
from toolway.identity import Caller
from toolway.oauth.per_user import lists_only_to_users
from toolway.v1.backend_pb2 import Backend

__all__ = ["BackendSession", "McpServer", "Reply"]

log = logging.getLogger(__name__)
T = TypeVar("T")

# The longest that a server's tools are held back by a list of prompts that does not come.
PROMPTS_SECONDS = 10.0


class McpServer:
    def __init__(self, config: Backend, outbound: OutboundClient, on_stale: Callable[[], None]) -> None:
        self._group = SessionGroup(config, outbound, on_stale)
        self._connector = self._group.connector
        self._per_user = lists_only_to_users(config)
        self._probes: dict[bool, asyncio.Task[BackendError | None]] = {}

    def session(
        self,
        key: str,
        caller: Caller,
        client: ClientProfile,
        listener: Listener,
        binding: Binding | None = None,
    ) -> BackendSession:
        return BackendSession(self._group, key, caller, client, listener, binding)

    def known_stateful(self, client: ClientProfile) -> bool | None:
        return self._connector.stateful(client)

    async def stateful(self, client: ClientProfile, caller: Caller | None = None) -> bool:
        """Whether serving this client takes a backend session. Raises BackendError if the backend is down.

        Where a credential stands in the way of finding out, the answer is yes, which is always safe.
        """
        known = self._connector.stateful(client)
        if known is None:
            modern = is_modern(client.revision)
            if modern not in self._probes:
                self._probes[modern] = probe = spawn(self._probe(client, caller))
                probe.add_done_callback(lambda _: self._probes.pop(modern))
            if failure := await asyncio.shield(self._probes[modern]):
                raise BackendError(str(failure), sent=False, kind=failure.kind)
            known = self._connector.stateful(client)
        return known is not False

    async def _probe(self, client: ClientProfile, caller: Caller | None) -> BackendError | None:
        bare = ClientProfile(client.revision)

        async def settle(connection: Connection, deadline: Deadline) -> None:
            # Old Python servers crash when a DELETE overtakes the end of the handshake.
            if connection.stateful:
                await connection.request("ping", {}, OwnExchange(caller, bare))

        try:
            await self._visit(caller, bare, settle)
        except Unreachable as error:
            return error
        except Exception as error:
            log.debug("%s could not be probed: %r", self._group.name, error)
        return None

    async def discover(
        self,
        caller: Caller | None = None,
        known: Catalog | None = None,
        session: BackendSession | None = None,
    ) -> Listing:
        """What the server offers: to `caller`, or else to the gateway's own credential. Items are `Raw`.

        `known` is what it offered before. Without a `session`, one is opened for the purpose.
        """
        if self._per_user and caller is None:
            return Listing(per_user=True)
        # Probing a child for the modern era costs a process of its own, and old ones never answer.
        revision = LATEST_LEGACY if self._connector.children else MODERN
        # Servers list their views, and the tools of those, only to a host of apps.
        client = ClientProfile(revision, EVERY_CAPABILITY | {"extensions": {APPS: APP_SETTINGS}})
        outbound = self._group.outbound

        async def read(connection: Connection, deadline: Deadline) -> Listing:
            async def request(method: str, params: Params) -> Raw:
                deadline.extend()
                return await connection.request(method, params, OwnExchange(caller, connection.owner.client))

            seconds = min(PROMPTS_SECONDS, outbound.timeouts.silence / 2)
            patience = functools.partial(outbound.clock.timeout, seconds)
            listing = await read_listing(request, connection.greeting, known, patience)
            if connection.modern and connection.has_headers:
                await self._group.mirroring.learn(listing.tools)
            return listing

        try:
            return await (session.run(read, safe=True) if session else self._visit(caller, client, read))
        except RpcError as error:
            raise BackendError(f"The backend's lists cannot be read: {error}", sent=True) from None
        except BackendError as error:
            # For admins alone, so not in a user's own listing.
            children = None if caller else self._connector.children
            if children and children.latest and (lines := children.latest.start_output):
                raise BackendError(
                    "\n    ".join((f"{error}. It wrote:", *lines)), sent=False, kind=error.kind
                ) from None
            raise

    async def _visit(
        self,
        caller: Caller | None,
        client: ClientProfile,
        work: Callable[[Connection, Deadline], Awaitable[T]],
    ) -> T:
        session = BackendSession(self._group, secrets.token_hex(8), caller, client, None)
        try:
            return await session.run(work, safe=True)
        finally:
            spawn(session.close())

    def set_limits(self, config: Backend) -> None:
        self._group.set_limits(config)

    def retire(self) -> None:
        """From now on no session ends by idling."""
        self._group.retired = True

    async def close(self) -> None:
        """End children and streams. Sessions on Streamable HTTP stay open for whoever has their binding."""
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*(session.detach() for session in list(self._group.sessions)))
        if self._connector.children:
            await self._connector.children.close()
