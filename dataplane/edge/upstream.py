"""A relayed backend as a central worker holds it: with its catalog and limits, and none of its secrets."""

import time
from collections.abc import Mapping
from typing import Any

from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mount import Upstream
from dataplane.backends.rest.request import Built
from dataplane.credentials import Authorization
from dataplane.edge import messages
from dataplane.edge.remote import RemoteServer
from dataplane.edge.site import Site, offline
from dataplane.edge.sites import Sites
from dataplane.protocol.exchange import ClientProfile, Exchange
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.results import Result
from dataplane.protocol.revisions import LATEST_LEGACY
from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.oauth.per_user import PER_USER_KINDS, kind_of
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import BackendReport


class _CredentialAtSite:
    """Only the edge worker has the credential. A central one needs to know whether it differs by user."""

    def __init__(self, config: Backend) -> None:
        self.per_user = kind_of(config) in PER_USER_KINDS

    async def authorization(self, caller: Caller | None) -> Authorization:
        raise offline()

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        return False


class _RemoteRest:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def call(self, tool: Tool, arguments: dict[str, Any] | Built, exchange: Exchange) -> Result:
        work = messages.RestCall(tool.name, encode(arguments) if isinstance(arguments, dict) else arguments)
        answer = await self._site.order(self._site.pick(), work, exchange)
        return Result(answer.json, notes=answer.notes, status=answer.status)


class RelayedUpstream(Upstream):
    def __init__(self, config: Backend, urls: list[str], sites: Sites) -> None:
        super().__init__(config, urls, _CredentialAtSite(config), on_stale=lambda: None)
        self._site = Site(config, sites, self.outbound.timeouts)
        self.mcp = RemoteServer(self._site)

    def rest(self, config: Backend) -> _RemoteRest:
        return _RemoteRest(self._site)

    async def connect(
        self, config: Backend, caller: Caller, arguments: Mapping[str, Any]
    ) -> tuple[bool, str]:
        """As `Credentials.connect`, which the edge worker runs."""
        own = OwnExchange(caller, ClientProfile(LATEST_LEGACY))
        answer = await self._site.order(self._site.pick(), messages.Connect(encode(arguments)), own)
        outcome: tuple[bool, str] = read(answer.json, tuple[bool, str])
        return outcome

    def replica_counts(self) -> tuple[int, int]:
        """The site counts as the one replica. Its edge workers report on the real ones."""
        return 1, min(1, len(self._site.heard_links()))

    def report(self) -> BackendReport:
        report = super().report()
        report.replicas, report.healthy_replicas = self.replica_counts()
        if not report.healthy_replicas:
            report.last_error, report.error_kind = str(error := offline()), error.kind
            report.error_time.FromSeconds(int(time.time()))
        return report
