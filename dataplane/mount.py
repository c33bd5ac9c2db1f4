"""A backend as this worker holds it."""

import asyncio
import functools
import secrets
from collections.abc import Callable

import msgspec

from dataplane.background import spawn
from dataplane.credentials import CredentialSource
from dataplane.exchange import Binding, ClientProfile
from dataplane.meter import Meter
from dataplane.rest import RestBackend
from dataplane.sessions.link import Holder, Link
from dataplane.upstream.gate import Gate
from dataplane.upstream.http import HttpClient
from dataplane.upstream.mcp import McpBackend
from dataplane.upstream.replicas import Replicas
from toolway.arguments import Arguments
from toolway.bounded import remember
from toolway.catalog import Catalog, Tool
from toolway.identity import Caller
from toolway.mirrors import mirrors_in
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import BackendReport

# Callers choose their capabilities, and each set needs a handshake of its own with a legacy backend.
MAX_POOLED_LINKS = 256
# Bounds the validators and decoded plans that one backend keeps. One that was dropped is built again.
MAX_PREPARED_TOOLS = 2048
# These fields shape the catalog alone, so a change to them leaves connections and sessions as they are.
_CATALOG_FIELDS = {"etag", "metadata", "description", "refresh", "include", "exclude", "tools"}
_CATALOG_FIELDS |= {"trust_hints", "changes", "workers"}


class Upstream:
    """A backend's connections, child processes and sessions. It outlives changes to the catalog."""

    def __init__(
        self, config: Backend, urls: list[str], credentials: CredentialSource, on_stale: Callable[[], None]
    ) -> None:
        self.name, self.isolation = config.name, config.isolation or "caller"
        self.forwarded_headers = [(name, name.lower().encode()) for name in config.forward_headers]
        self.credentials = credentials
        self.http = HttpClient(config)
        self.replicas = Replicas(urls, self.http.probe)
        self.gate = Gate(config)
        self.meter = Meter()
        self._config, self.urls, self._on_stale = config, urls, on_stale
        self._links: set[Link] = set()
        self._pooled: dict[tuple[str, bytes], Link] = {}

    @functools.cached_property
    def mcp(self) -> McpBackend:
        return McpBackend(self._config, self.http, self.replicas, self.credentials, self._on_stale)

    def serves(self, config: Backend, urls: list[str]) -> bool:
        return urls == self.urls and _connection_fields(config) == _connection_fields(self._config)

    def link(
        self, key: str, caller: Caller, client: ClientProfile, holder: Holder, binding: Binding | None
    ) -> Link:
        return Link(self.name, self.mcp, self._links, key, caller, client, holder, binding)

    def passing_link(self, caller: Caller, client: ClientProfile) -> Link:
        """A link for one call or stream, which its user ends."""
        return Link(self.name, self.mcp, self._links, secrets.token_hex(8), caller, client, lasting=False)

    def pooled_link(self, caller: Caller, client: ClientProfile) -> Link:
        """The link that serves every caller with this profile."""
        key = client.revision, msgspec.json.encode(client.capabilities, order="sorted")
        link = self._pooled.get(key)
        if link is None:
            if len(self._pooled) >= MAX_POOLED_LINKS:
                return self.passing_link(caller, client)
            link = self._pooled[key] = Link(self.name, self.mcp, self._links, self.name, caller, client)
        return link

    def report(self) -> BackendReport:
        report = BackendReport(
            name=self.name,
            replicas=len(self.urls),
            healthy_replicas=self.replicas.healthy,
            last_error=self.replicas.last_error,
        )
        if report.last_error:
            report.error_time.FromSeconds(int(self.replicas.error_time))
        report.MergeFrom(self.meter.report())
        return report

    def retire(self) -> None:
        if "mcp" in vars(self):
            self.mcp.retire()

    async def close(self, *, keep_state: bool) -> None:
        """With `keep_state`, backend sessions that belong to a client's session stay open for it."""
        pooled = set(self._pooled.values())
        ends = [
            link.end(keep_state=keep_state and link.lasting and link not in pooled) for link in self._links
        ]
        await asyncio.gather(*map(spawn, ends), return_exceptions=True)
        if "mcp" in vars(self):
            await self.mcp.close()
        self.replicas.close()
        await self.http.close()


def _connection_fields(config: Backend) -> list[object]:
    return [(field.name, value) for field, value in config.ListFields() if field.name not in _CATALOG_FIELDS]


class Prepared:
    """What a tool needs at call time, built at its first call."""

    __slots__ = ("arguments", "mirrors", "tool")

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.arguments = Arguments(tool)
        self.mirrors = [] if tool.plan else mirrors_in(tool.definition)


class Personal:
    """One user's catalog of a backend. It is never stored, and changes by being replaced."""

    def __init__(self, catalog: Catalog, expires: float) -> None:
        self.catalog, self.expires = catalog, expires
        self.by_name = {tool.name: tool for tool in catalog.tools}
        self.by_listed = {tool.listed: tool for tool in catalog.tools}
        self.loading: asyncio.Task[None] | None = None


class Mount:
    """One version of a backend's config and catalog, on its `Upstream`."""

    def __init__(self, config: Backend, catalog: Catalog | None, upstream: Upstream) -> None:
        self.name = upstream.name
        self.config, self.catalog, self.upstream = config, catalog, upstream
        self.rest = (
            RestBackend(config, upstream.http, upstream.replicas, upstream.credentials)
            if config.openapi and catalog
            else None
        )
        self._prepared: dict[str, Prepared] = {}
        # By subject, where the backend shows each user a catalog of their own.
        self.personal: dict[str, Personal] = {}

    @functools.cached_property
    def tools(self) -> dict[str, Tool]:
        """By their own names."""
        return {tool.name: tool for tool in (self.catalog.tools if self.catalog else ())}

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
