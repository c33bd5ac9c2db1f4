"""The gateway as an OAuth resource server: where clients learn how to sign in (RFC 9728 and RFC 6750)."""

import asyncio
import re
from collections.abc import Callable, Iterable

import msgspec

from dataplane.http.asgi import Request
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Unauthenticated
from toolway.identity.claims import scope_to_request
from toolway.oauth import http
from toolway.v1.access_pb2 import Issuer

WELL_KNOWN = "/.well-known/oauth-protected-resource"
SERVER_METADATA = "/.well-known/oauth-authorization-server"
# Anyone may ask for the issuer's metadata, so this bounds how often that reaches the issuer.
COPY_SECONDS = 30
# Any name gets a document, so that the answer tells nobody which backends exist.
_ENDPOINT = re.compile(r"/(mcp|sse)(/[\w.-]+)?/?", re.ASCII)
# The options of an endpoint, such as `tools=all`. Any other query may hold a secret, and is not repeated.
_OPTIONS = re.compile(rb"((tools|results)=[a-z]{1,16}(&|$)){1,2}")
_UNQUOTABLE = re.compile(r'[^ -~]|["\\]')


class OAuthResource:
    """`base_url` is where clients reach the gateway."""

    def __init__(self, snapshot: Snapshot, base_url: str) -> None:
        self._base = http.base_url(base_url)
        self._issuers = snapshot.issuers
        # Clients sign in at the first server, so the gateway itself leads where it can sign users in.
        issuers = sorted(snapshot.issuers.values(), key=lambda one: (not one.HasField("login"), one.name))
        self._servers = list(
            dict.fromkeys(self._base if one.HasField("login") else one.url for one in issuers)
        )
        # A refresh token is the client's own affair, and no need of this resource.
        self._scopes = [
            scope_to_request(issuer, scope)
            for issuer in issuers[:1]
            for scope in issuer.scopes
            if scope != "offline_access"
        ]

    def _url(self, request: Request, path: str) -> str:
        """Strict clients compare the resource with the URL that they were given, so keep their spelling."""
        aliases = http.loopback_aliases(self._base)
        base = next((alias for alias in aliases if alias.split("/")[2] == request.host), self._base)
        return base + path + (f"?{request.query.decode()}" if _OPTIONS.fullmatch(request.query) else "")

    def document(self, request: Request) -> bytes | None:
        """The metadata at a path under WELL_KNOWN. None without an issuer."""
        endpoint = request.path.removeprefix(WELL_KNOWN) or "/mcp"
        if not self._servers or not request.path.startswith(WELL_KNOWN) or not _ENDPOINT.fullmatch(endpoint):
            return None
        document = {
            "resource": self._url(request, endpoint),
            "resource_name": "toolway",
            "authorization_servers": self._servers,
            "bearer_methods_supported": ["header"],
        }
        return msgspec.json.encode(document | ({"scopes_supported": self._scopes} if self._scopes else {}))

    def challenge(self, request: Request, error: Unauthenticated | None = None) -> str:
        """`WWW-Authenticate` for a 401. Give `error` only if a token was sent."""
        fault = {"error": "invalid_token", "error_description": str(error)} if error else {}
        return self._header(request, fault, self._scopes)

    def insufficient_scope(self, request: Request, issuer: str, scopes: Iterable[str]) -> str:
        """`WWW-Authenticate` for a 403, to a caller of this issuer."""
        spelt = (scope_to_request(self._issuers.get(issuer, Issuer()), scope) for scope in scopes)
        return self._header(request, {"error": "insufficient_scope"}, spelt)

    def _header(self, request: Request, fault: dict[str, str], scopes: Iterable[str]) -> str:
        fields = {"realm": "toolway", **fault, "scope": " ".join(scopes)}
        if self._servers:
            endpoint = request.path if _ENDPOINT.fullmatch(request.path) else ""
            fields["resource_metadata"] = self._url(request, WELL_KNOWN + endpoint)
        return "Bearer " + ", ".join(f'{k}="{_UNQUOTABLE.sub("", v)}"' for k, v in fields.items() if v)


class ServerMetadata:
    """Clients of 2025-03-26 look for the authorization server at the gateway's own root, so it has a copy."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = asyncio.Lock()
        self._issuer: Issuer | None = None
        self._copy: bytes | None = None
        self._expires = 0.0

    async def of(self, snapshot: Snapshot) -> bytes | None:
        if not snapshot.issuers:
            return None
        issuer = snapshot.issuers[min(snapshot.issuers)]
        async with self._lock:
            if issuer is not self._issuer or self._clock() >= self._expires:
                try:
                    self._copy = msgspec.json.encode(await http.OAuthHttp(issuer.ca).metadata(issuer.url))
                except http.Unreachable:
                    self._copy = None
                self._issuer, self._expires = issuer, self._clock() + COPY_SECONDS
            return self._copy
