"""One worker's credentials: a source for each backend, and the pages and keys that it publishes for them."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.base import Authorization, CredentialSource, Flights, NeedsConnection, SourceConfig
from dataplane.credentials.connect.browser import ConnectPages
from dataplane.credentials.connect.handover import Handover
from dataplane.credentials.connect.links import Links
from dataplane.credentials.connect.overview import Overview
from dataplane.credentials.connect.own_accounts import OwnAccounts
from dataplane.credentials.connect.tool import run_tool
from dataplane.credentials.grants import Grants, Held
from dataplane.credentials.kinds import KINDS
from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import SERVER_METADATA, ServerMetadata
from dataplane.http.pages import Page, PageHandler
from dataplane.http.sign_in.browsers import Browsers
from toolway.cluster.link import ControlLink
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.oauth.discovery import ServerFinder
from toolway.oauth.http import TIMEOUT_SECONDS, base_url
from toolway.oauth.per_user import STORED_KINDS, kind_of, origins_of
from toolway.options import WorkerOptions
from toolway.secrets.sealing import KeyRing
from toolway.v1.backend_pb2 import Backend
from toolway.v1.credential_pb2 import Credential

KEY_SET = "/.well-known/jwks.json"
_PUBLIC_JSON = ((b"content-type", b"application/json"), (b"access-control-allow-origin", b"*"))


class WithDiscovery:
    """Keeps discovery apart, so that it never uses a user's credential and no call uses discovery's."""

    def __init__(self, calls: CredentialSource, discovery: CredentialSource) -> None:
        self.per_user = calls.per_user
        self._calls, self._discovery = calls, discovery

    async def authorization(self, caller: Caller | None) -> Authorization:
        return await (self._calls if caller else self._discovery).authorization(caller)

    def rejected(self, caller: Caller | None, authorization: Authorization) -> bool:
        return (self._calls if caller else self._discovery).rejected(caller, authorization)


class Credentials:
    def __init__(
        self, control: ControlLink, options: WorkerOptions, clock: Callable[[], float] = time.time
    ) -> None:
        # Told the backend and subject when a user's credential is revoked, or replaced by another account's.
        self.on_disconnect: Callable[[str, str], None] = lambda backend, subject: None
        # Told the same when a user may have connected an account, on whichever worker.
        self.on_stored: Callable[[str, str], None] = lambda backend, subject: None
        # Says whether a user may connect an account at a backend.
        self.may_connect: Callable[[Caller, str], bool] = lambda user, backend: False
        self._base_url = base_url(options.base_url)
        self._clock = clock
        self._snapshot = Snapshot()
        self._grants = Grants(
            control, lambda *key: self.on_disconnect(*key), lambda *key: self.on_stored(*key)
        )
        self._flights: Flights[Held] = Flights()
        self._links = Links(self._base_url, clock)
        self._handover = Handover(self._grants, self._links)
        self._sources: dict[str, tuple[Backend, CredentialSource]] = {}
        self._accounts: dict[str, Accounts] = {}
        self._server_metadata = ServerMetadata(clock)
        self._needed = asyncio.Event()
        self.own_accounts = OwnAccounts(
            self._links,
            self._handover,
            lambda: self._snapshot.backends,
            self._accounts_of,
            lambda user, backend: self.may_connect(user, backend),
        )

    def apply(self, snapshot: Snapshot) -> None:
        if snapshot.sealing_keys != self._snapshot.sealing_keys:
            self._links.ring = KeyRing(snapshot.sealing_keys)
        for name in self._sources.keys() - snapshot.backends.keys():
            del self._sources[name]
            self._accounts.pop(name, None)
        self._snapshot = snapshot

    async def run(self) -> None:
        """Hears of revoked credentials, from when a backend first needs users' own."""
        await self._needed.wait()
        try:
            await self._grants.watch()
        finally:
            # A refresh that is cut short would lose its user's account.
            if self._flights.running:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._flights.running.values(), timeout=TIMEOUT_SECONDS)

    def source(self, config: Backend) -> CredentialSource:
        """The same source, with its tokens, for as long as the backend's config is the same."""
        held = self._sources.get(config.name)
        if held is None or held[0] is not config:
            held = self._sources[config.name] = config, self._build(config)
        return held[1]

    async def connect(
        self, config: Backend, caller: Caller, arguments: Mapping[str, Any]
    ) -> tuple[bool, str]:
        """Answers `<backend>__connect`: whether the caller is connected now, and the text of the result."""
        if accounts := self._accounts_of(config.name):
            return await run_tool(accounts, self._links, self._handover, caller, arguments)
        await self.source(config).authorization(caller)
        return True, f"{config.name} is connected, under the account that the user signed in with."

    def pages(self, browsers: Browsers) -> list[PageHandler]:
        return [
            self._serve_published,
            ConnectPages(self._links, self._handover, self._accounts_of, browsers).serve,
            Overview(self._links, self.own_accounts, browsers).serve,
        ]

    async def _serve_published(self, request: Request) -> Page | None:
        if request.path == KEY_SET:
            from dataplane.credentials.assertions import key_set

            return Page(200, list(_PUBLIC_JSON), key_set(self._snapshot.sealing_keys))
        if request.path == SERVER_METADATA and (copy := await self._server_metadata.of(self._snapshot)):
            return Page(200, list(_PUBLIC_JSON), copy)
        return None

    def _accounts_of(self, backend: str) -> Accounts | None:
        config = self._snapshot.backends.get(backend)
        if config is None or kind_of(config) not in STORED_KINDS:
            return None
        self.source(config)
        return self._accounts[backend]

    def _build(self, config: Backend) -> CredentialSource:
        headers = {name.lower(): secret.value for name, secret in config.headers.items()}
        source = self._source_of(config, config.credential, headers)
        if source.per_user or config.HasField("discovery_credential"):
            source = WithDiscovery(source, self._source_of(config, config.discovery_credential, headers))
        if config.assert_identity:
            from dataplane.credentials.assertions import Asserting

            return Asserting(
                source, config.name, self._base_url, lambda: self._snapshot.sealing_keys[0], self._clock
            )
        return source

    def _source_of(
        self, config: Backend, credential: Credential, headers: dict[str, str]
    ) -> CredentialSource:
        stored = functools.partial(self._stored_accounts, config, headers)
        build = KINDS[credential.WhichOneof("kind")]
        return build(SourceConfig(config, credential, headers, self._clock, stored))

    def _stored_accounts(
        self, config: Backend, headers: dict[str, str], servers: ServerFinder | None
    ) -> Accounts:
        name = config.name

        def origins() -> list[str]:
            return origins_of(config, self._snapshot.catalogs.get(name))

        def invite(caller: Caller, reason: str, scopes: Sequence[str]) -> NeedsConnection:
            catalog = self._snapshot.catalogs.get(name)
            tools = (tool.listed for tool in (reversed(catalog.tools) if catalog else ()) if tool.connects)
            return self._links.invite(name, next(tools, f"{name}__connect"), caller, reason, scopes)

        self._needed.set()
        accounts = Accounts(
            config, servers, headers, self._grants, self._flights, origins, invite, self._clock
        )
        self._accounts[name] = accounts
        return accounts
