"""Finds an MCP server's authorization server from the server's URL alone (RFC 9728).

1. A request without a token gets a 401, whose challenge may name the server's metadata and its scopes.
2. The metadata lies there, or at one of two well-known paths. It names the issuer, resource and scopes.
3. A server of revision 2025-03-26 has no such metadata. Its own origin is the issuer.

The MCP server chooses all of this, so a token is bound to the issuer that gave it, and no configured
secret goes to an issuer that was found this way.
"""

import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from toolway.net.addresses import origin_of
from toolway.net.url_secrets import shown, without_tokens
from toolway.oauth.challenge import bearer_challenge, scopes_among
from toolway.oauth.client import AuthorizationServer
from toolway.oauth.http import (
    OAuthHttp,
    OtherIssuer,
    Unreachable,
    Unusable,
    is_down,
    is_secure,
    may_name,
    without_query,
)
from toolway.v1.credential_pb2 import OAuthClient

# After this long a new sign-in reads the metadata again, so that a server can move to another issuer.
FRESH_SECONDS = 600
# Asks for nothing and changes nothing, also at a server that needs no token.
_PING = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
_ACCEPT = {"accept": "application/json, text/event-stream"}

_WELL_KNOWN = "/.well-known/oauth-protected-resource"


def needs_discovery(config: OAuthClient) -> bool:
    return not (config.issuer or config.token_url)


class ServerFinder:
    """Gives a backend's authorization server: the configured one, or else the one that `url` names."""

    def __init__(
        self, config: OAuthClient, url: str, ca: str = "", clock: Callable[[], float] = time.time
    ) -> None:
        self._config, self._url, self._ca, self._clock = config, url, ca, clock
        self._configured = None if needs_discovery(config) else AuthorizationServer(config, url, clock=clock)
        self._found: AuthorizationServer | None = None
        self._fresh_until = 0.0

    def may_be(self, server_id: str) -> bool:
        """Whether a token of that server may go to the backend."""
        return server_id == self._configured.id if self._configured else bool(server_id)

    async def server(self, expected: str = "") -> AuthorizationServer:
        """Raises `Unreachable`. The result may differ from `expected`, which only spares a new search."""
        if self._configured:
            return self._configured
        if self._found and (self._found.id == expected if expected else self._clock() < self._fresh_until):
            return self._found
        config = await discover(self._config, self._url, self._ca)
        if self._found is None or self._found.config != config:
            self._found = AuthorizationServer(config, is_discovered=True, clock=self._clock)
        self._fresh_until = self._clock() + FRESH_SECONDS
        return self._found


async def discover(config: OAuthClient, url: str, ca: str = "") -> OAuthClient:
    """`config`, with the issuer, resource and scopes that the MCP server at `url` states."""
    http = OAuthHttp(ca or config.ca.value)
    _, challenge = await _ask_without_token(http, url)
    document = await _resource_metadata(http, url, challenge.get("resource_metadata", ""))
    parts = urlsplit(url)
    issuers = document.get("authorization_servers") or [f"{parts.scheme}://{parts.netloc}"]
    issuer = issuers[0] if isinstance(issuers, list) else None
    resource = document.get("resource", without_query(url))
    if not (isinstance(issuer, str) and is_secure(issuer) and may_name(url, issuer)):
        raise Unusable(f"{shown(url)} names no authorization server that the gateway may use. Set `issuer`")
    if not config.resource and not _covers(resource, url):
        # Otherwise a server could obtain its users' tokens for another.
        claimed = without_tokens(repr(resource), [url])[:200]
        raise Unusable(f"{shown(url)} says that it is the resource {claimed}. If it is, set `resource`")
    offered = document.get("scopes_supported")
    scopes = challenge.get("scope", "").split() or (offered if isinstance(offered, list) else [])
    found = OAuthClient()
    found.CopyFrom(config)
    found.issuer, found.resource = issuer, config.resource or resource
    found.scopes[:] = list(config.scopes) or scopes_among(scopes)
    return found


async def takes_sign_in(url: str) -> bool:
    """Whether the MCP server at `url` wants a token, and says where to get one."""
    try:
        status, challenge = await _ask_without_token(OAuthHttp(), url)
        if status == 401 and "resource_metadata" not in challenge:
            await (await ServerFinder(OAuthClient(), url).server()).metadata()
    except Unreachable as error:
        return isinstance(error, OtherIssuer)
    return status == 401


async def _ask_without_token(http: OAuthHttp, url: str) -> tuple[int, dict[str, str]]:
    """The status, and the challenge's parameters."""
    status, headers = await http.head_of("POST", url, json=_PING, headers=_ACCEPT)
    if status in (404, 405):
        # The endpoint of the HTTP+SSE transport takes only GET.
        status, headers = await http.head_of("GET", url, headers=_ACCEPT)
    return status, bearer_challenge(headers)


async def _resource_metadata(http: OAuthHttp, url: str, named: str) -> dict[str, Any]:
    """Empty if the server has none."""
    parts = urlsplit(url)
    root = f"{parts.scheme}://{parts.netloc}{_WELL_KNOWN}"
    places = [named] if is_secure(named) and may_name(url, named) else []
    for place in dict.fromkeys((*places, root + parts.path, root + parts.path.rstrip("/"), root)):
        status, document = await http.request("GET", place)
        if status == 200 and "resource" in document:
            return document
        if is_down(status):
            raise Unreachable(f"{shown(place)} answered HTTP {status}")
    return {}


def _covers(resource: object, url: str) -> bool:
    """Whether `url` is the resource, or lies below it."""
    if not isinstance(resource, str):
        return False
    try:
        above, path = (urlsplit(each).path.rstrip("/") + "/" for each in (resource, url))
        return origin_of(resource) == origin_of(url) and path.startswith(above)
    except ValueError:
        return False
