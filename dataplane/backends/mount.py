"""A backend as this worker holds it."""

import asyncio
import functools
import math
import secrets
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import msgspec

from dataplane.backends.clock import SYSTEM_CLOCK, Clock
from dataplane.backends.mcp.handle import HandleOwner, SessionHandle
from dataplane.backends.mcp.interface import McpBackend
from dataplane.backends.mcp.server import McpServer
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.rest.backend import MAX_PREPARED_TOOLS, RestBackend
from dataplane.backends.rest.request import Built
from dataplane.backends.stats import CallStats
from dataplane.backends.transport.concurrency import ConcurrencyLimit
from dataplane.background import spawn
from dataplane.credentials import CredentialSource
from dataplane.protocol.exchange import Binding, ClientProfile, Exchange
from dataplane.protocol.results import Result
from dataplane.protocol.revisions import LATEST_LEGACY
from toolway.arguments import Arguments
from toolway.caching import remember
from toolway.catalog import Catalog, Listing, Tool
from toolway.catalog.mirrors import mirrors_in
from toolway.cluster.backend_fields import KEEP_CONNECTIONS
from toolway.identity import ANONYMOUS, Caller
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import BackendReport

# Callers choose their capabilities, and each set needs a handshake of its own with a legacy backend.
MAX_POOLED_HANDLES = 256
# A shared session offers no capability: a question on it could reach the wrong caller.
_EVERYONE = ClientProfile(LATEST_LEGACY)


class RestCaller(Protocol):
    async def call(self, tool: Tool, arguments: dict[str, Any] | Built, exchange: Exchange) -> Result: ...


class Upstream:
    """A backend's connections, child processes and sessions. It outlives changes to the catalog."""

    def __init__(
        self,
        config: Backend,
        urls: list[str],
        credentials: CredentialSource,
        on_stale: Callable[[], None],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.name, self.isolation = config.name, config.isolation or "caller"
        self.forwarded_headers = [(name, name.lower().encode()) for name in config.forward_headers]
        self.credentials = credentials
        self.outbound = OutboundClient(config, urls, credentials, clock)
        self.replicas = self.outbound.replicas
        # It opens nothing until it is used, which for a REST backend is never.
        self.mcp: McpBackend = McpServer(config, self.outbound, on_stale)
        self.concurrency = ConcurrencyLimit(config, clock)
        self.stats = CallStats(clock)
        # The calls that this worker is running for central workers.
        self.relayed_calls = 0
        self._config, self.urls = config, urls
        self._handles: set[SessionHandle] = set()
        self._pooled: dict[tuple[str, bytes], SessionHandle] = {}

    def set_limits(self, config: Backend) -> None:
        """Take the timeouts and limits of a config that this `serves`, once that config is in force."""
        self.outbound.timeouts.set_limits(config)
        self.concurrency.set_limits(config)
        self.mcp.set_limits(config)

    def rest(self, config: Backend) -> RestCaller:
        return RestBackend(config, self.outbound)

    def serves(self, config: Backend, urls: list[str]) -> bool:
        return urls == self.urls and _connection_fields(config) == _connection_fields(self._config)

    def handle(
        self, key: str, caller: Caller, client: ClientProfile, owner: HandleOwner, binding: Binding | None
    ) -> SessionHandle:
        return SessionHandle(self.name, self.mcp, self._handles, key, caller, client, owner, binding)

    def passing_handle(self, caller: Caller, client: ClientProfile) -> SessionHandle:
        """A handle for one call or stream, which its user ends."""
        return SessionHandle(
            self.name, self.mcp, self._handles, secrets.token_hex(8), caller, client, lasting=False
        )

    def pooled_handle(self, caller: Caller, client: ClientProfile) -> SessionHandle:
        """The handle that serves every caller with this profile."""
        key = client.revision, msgspec.json.encode(client.capabilities, order="sorted")
        handle = self._pooled.get(key)
        if handle is None:
            if len(self._pooled) >= MAX_POOLED_HANDLES:
                return self.passing_handle(caller, client)
            handle = self._pooled[key] = SessionHandle(
                self.name, self.mcp, self._handles, self.name, caller, client
            )
        return handle

    def shared_handle(self, caller: Caller) -> SessionHandle:
        """The one handle of a backend with `isolation: shared`."""
        return self.pooled_handle(caller, _EVERYONE)

    def replica_counts(self) -> tuple[int, int]:
        """How many replicas there are, and how many of them take calls."""
        return len(self.urls), self.replicas.healthy

    def report(self) -> BackendReport:
        report = BackendReport(
            name=self.name,
            replicas=len(self.urls),
            healthy_replicas=self.replicas.healthy,
            last_error=self.replicas.last_error,
            error_kind=self.replicas.error_kind,
        )
        if report.last_error:
            report.error_time.FromSeconds(int(self.replicas.error_time))
        report.MergeFrom(self.stats.report())
        return report

    def retire(self) -> None:
        self.mcp.retire()

    async def close(self, *, keep_state: bool) -> None:
        """With `keep_state`, backend sessions that belong to a client's session stay open for it."""
        pooled = set(self._pooled.values())
        ends = [
            handle.end(keep_state=keep_state and handle.lasting and handle not in pooled)
            for handle in self._handles
        ]
        await asyncio.gather(*map(spawn, ends), return_exceptions=True)
        await self.mcp.close()
        await self.outbound.close()


def _connection_fields(config: Backend) -> list[object]:
    return [(field.name, value) for field, value in config.ListFields() if field.name not in KEEP_CONNECTIONS]


class Prepared:
    """What a tool needs at call time, built at its first call."""

    __slots__ = ("arguments", "mirrors", "tool")

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.arguments = Arguments(tool)
        self.mirrors = [] if tool.plan else mirrors_in(tool.definition)


class UserCatalog:
    """One user's catalog of a backend. It is never stored, and changes by being replaced."""

    def __init__(self, catalog: Catalog, expires: float) -> None:
        self.catalog, self.expires = catalog, expires
        self.by_name = {tool.name: tool for tool in catalog.tools}
        self.by_listed = {tool.listed: tool for tool in catalog.tools}
        self.loading: asyncio.Task[None] | None = None
        # What the user must do first, if that is why the last load failed.
        self.invitation = ""


class SessionCatalog(UserCatalog):
    """What one backend session lists beyond the stored catalog, as of its `list_changes`."""

    def __init__(self, catalog: Catalog, changes: int) -> None:
        super().__init__(catalog, math.inf)
        self.changes = changes


class Mount:
    """One version of a backend's config and catalog, on its `Upstream`."""

    def __init__(self, config: Backend, catalog: Catalog | None, upstream: Upstream) -> None:
        self.name = upstream.name
        self.config, self.catalog, self.upstream = config, catalog, upstream
        self.rest = upstream.rest(config) if config.openapi and catalog else None
        self._prepared: dict[str, Prepared] = {}
        # By subject, where the backend shows each user a catalog of their own.
        self.user_catalogs: dict[str, UserCatalog] = {}
        self.session_catalogs: WeakKeyDictionary[SessionHandle, SessionCatalog] = WeakKeyDictionary()
        # Whether a caller's session may add tools and prompts to the catalog.
        self.takes_additions = (
            not config.openapi and upstream.isolation == "caller" and config.changes != "review"
        )

    @functools.cached_property
    def tools(self) -> dict[str, Tool]:
        """By their own names."""
        return {tool.name: tool for tool in (self.catalog.tools if self.catalog else ())}

    async def discover(self) -> Listing:
        """A shared child is asked itself, because a second copy may find its files or its port locked."""
        is_shared_child = self.config.command and self.upstream.isolation == "shared"
        session = self.upstream.shared_handle(ANONYMOUS).session if is_shared_child else None
        return await self.upstream.mcp.discover(known=self.catalog, session=session)

    @functools.cached_property
    def has_resources(self) -> bool:
        return self.offers("resources")

    def offers(self, capability: str, feature: str = "") -> bool:
        """Whether an MCP backend declared this, such as `resources` and its `subscribe`."""
        if self.catalog and self.catalog.per_user:
            return True
        declared = self.catalog.capabilities.get(capability) if self.catalog else None
        return isinstance(declared, dict) and (not feature or bool(declared.get(feature)))

    def prepared(self, tool: Tool) -> Prepared:
        found = self._prepared.get(tool.name)
        if found is None or found.tool is not tool:
            found = remember(self._prepared, tool.name, Prepared(tool), MAX_PREPARED_TOOLS)
        return found
