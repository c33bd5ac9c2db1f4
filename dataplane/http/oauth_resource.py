"""The gateway as an OAuth resource server: where clients learn how to sign in (RFC 9728 and RFC 6750)."""

import asyncio
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote

import msgspec

from toolway.cluster.snapshot import Snapshot
from toolway.identity import Unauthenticated
from toolway.oauth import http
from toolway.v1.access_pb2 import Issuer

WELL_KNOWN = "/.well-known/oauth-protected-resource"
SERVER_METADATA = "/.well-known/oauth-authorization-server"
# Anyone may ask for the issuer's metadata, so this bounds how often that reaches the issuer.
COPY_SECONDS = 30
# Any name gets a document, so that the answer tells nobody which backends exist.
_ENDPOINT = re.compile(r"/(mcp|sse)(/[\w.-]+)?/?", re.ASCII)
_UNQUOTABLE = re.compile(r'[^ -~]|["\\]')


class OAuthResource:
    """`base_url` is where clients reach the gateway."""

    def __init__(self, snapshot: Snapshot, base_url: str) -> None:
        self._base = http.base_url(base_url)
        issuers = [snapshot.issuers[name] for name in sorted(snapshot.issuers)]
        self._servers = [issuer.url for issuer in issuers]
        # Clients sign in at the first. A refresh token is their own affair, and no need of this resource.
        self._scopes = [
            scope for issuer in issuers[:1] for scope in issuer.scopes if scope != "offline_access"
        ]

    def _base_for(self, host: str | None) -> str:
        """Clients compare the resource with the URL that they were given, so answer in their spelling."""
        aliases = http.loopback_aliases(self._base)
        return next((alias for alias in aliases if alias.split("/")[2] == host), self._base)

    def document(self, path: str, host: str | None = None) -> bytes | None:
        """The metadata at a path under WELL_KNOWN. None without an issuer. `host` is the request's."""
        endpoint = path.removeprefix(WELL_KNOWN) or "/mcp"
        if not self._servers or not path.startswith(WELL_KNOWN) or not _ENDPOINT.fullmatch(endpoint):
            return None
        document = {
            "resource": self._base_for(host) + endpoint.rstrip("/"),
            "resource_name": "toolway",
            "authorization_servers": self._servers,
            "bearer_methods_supported": ["header"],
        }
        return msgspec.json.encode(document | ({"scopes_supported": self._scopes} if self._scopes else {}))

    def challenge(self, path: str, error: Unauthenticated | None = None, host: str | None = None) -> str:
        """`WWW-Authenticate` for a 401. Give `error` only if a token was sent."""
        fault = {"error": "invalid_token", "error_description": str(error)} if error else {}
        return self._header(path, host, fault, self._scopes)

    def insufficient_scope(self, path: str, scopes: Iterable[str], host: str | None = None) -> str:
        """`WWW-Authenticate` for a 403."""
        return self._header(path, host, {"error": "insufficient_scope"}, scopes)

    def _header(self, path: str, host: str | None, fault: dict[str, str], scopes: Iterable[str]) -> str:
        fields = {"realm": "toolway", **fault, "scope": " ".join(scopes)}
        if self._servers:
            endpoint = quote(path.rstrip("/")) if _ENDPOINT.fullmatch(path) else ""
            fields["resource_metadata"] = self._base_for(host) + WELL_KNOWN + endpoint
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
