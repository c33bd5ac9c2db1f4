"""One worker's credentials: a source for each backend, and the pages and keys that it publishes for them."""

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import anyio

from dataplane.credentials.accounts import Accounts
from dataplane.credentials.base import Authorization, CredentialSource, Flights, NeedsConnection, SourceConfig
from dataplane.credentials.connecting import CALLBACKS, LINKS, Connecting
from dataplane.credentials.grants import Grants, Held
from dataplane.credentials.kinds import KINDS
from dataplane.credentials.pages import Response
from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import SERVER_METADATA, ServerMetadata
from dataplane.http.pages import Page
from toolway.cluster.link import ControlLink
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.oauth.client import AuthorizationServer
from toolway.oauth.http import TIMEOUT_SECONDS, base_url
from toolway.oauth.per_user import STORED_KINDS, kind_of, origins_of
from toolway.options import WorkerOptions
from toolway.secrets.sealing import KeyRing
from toolway.v1.backend_pb2 import Backend
from toolway.v1.credential_pb2 import Credential

KEY_SET = "/.well-known/jwks.json"
_PUBLIC_JSON = ((b"content-type", b"application/json"), (b"access-control-allow-origin", b"*"))


def serves(path: str) -> bool:
    """Whether `Credentials.route` answers for this path. These take no bearer token."""
    return path in (KEY_SET, SERVER_METADATA) or path.startswith((LINKS, CALLBACKS))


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
        self._base_url = base_url(options.base_url)
        self._clock = clock
        self._snapshot = Snapshot()
        self._grants = Grants(control, lambda backend, subject: self.on_disconnect(backend, subject))
        self._flights: Flights[Held] = Flights()
        self._connecting = Connecting(self._base_url, self._grants, self._accounts_of, clock)
        self._sources: dict[str, tuple[Backend, CredentialSource]] = {}
        self._accounts: dict[str, Accounts] = {}
        self._server_metadata = ServerMetadata(clock)
        self._needed = asyncio.Event()

    def apply(self, snapshot: Snapshot) -> None:
        if snapshot.sealing_keys != self._snapshot.sealing_keys:
            self._connecting.ring = KeyRing(snapshot.sealing_keys)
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
            return await self._connecting.run_tool(accounts, caller, arguments)
        await self.source(config).authorization(caller)
        return True, f"{config.name} is connected, under the account that the user signed in with."

    async def serve(self, request: Request) -> Page | None:
        query = request.query.decode("latin-1")
        answer = await self.route(request.method, request.path, query, {}, request.body)
        return Page(*answer) if answer else None

    async def route(
        self, method: str, path: str, query: str, headers: Mapping[str, str], body: bytes
    ) -> Response | None:
        if path == KEY_SET:
            from dataplane.credentials.assertions import key_set

            return 200, list(_PUBLIC_JSON), key_set(self._snapshot.sealing_keys)
        if path == SERVER_METADATA:
            copy = await self._server_metadata.of(self._snapshot)
            return (200, list(_PUBLIC_JSON), copy) if copy else None
        return await self._connecting.serve(method, path, query, body) if serves(path) else None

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
        self, config: Backend, headers: dict[str, str], server: AuthorizationServer | None
    ) -> Accounts:
        name = config.name

        def origins() -> list[str]:
            return origins_of(config, self._snapshot.catalogs.get(name))

        def invite(subject: str) -> NeedsConnection:
            catalog = self._snapshot.catalogs.get(name)
            tools = (tool.listed for tool in (reversed(catalog.tools) if catalog else ()) if tool.connects)
            return self._connecting.invite(name, subject, next(tools, f"{name}__connect"))

        self._needed.set()
        accounts = Accounts(
            config, server, headers, self._grants, self._flights, origins, invite, self._clock
        )
        self._accounts[name] = accounts
        return accounts
