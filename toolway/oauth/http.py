"""HTTP towards authorization servers: metadata, key sets and token endpoints."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Collection
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from toolway.net import ports
from toolway.net.addresses import is_link_local
from toolway.net.url_secrets import shown

if TYPE_CHECKING:
    import httpx

# A call may be waiting on the answer, so a silent server must fail soon.
TIMEOUT_SECONDS = 10
# Key sets and tokens take a few KiB. A larger reply is refused unread.
MAX_REPLY_BYTES = 1 << 20


class Unreachable(Exception):
    """No usable answer came. The message is for an admin: it may hold a URL, but never a secret."""


class Unusable(Unreachable):
    """The server answers, but its setup and the gateway's do not fit together. Trying again cannot help."""


class OtherIssuer(Unusable):
    """The server's metadata names another issuer than the one whose metadata was asked for."""


def is_down(status: int) -> bool:
    return status >= 500 or status == 429


def without_query(url: str) -> str:
    """A query may hold a secret, and is no part of a resource's name."""
    return url.partition("?")[0].partition("#")[0]


def is_loopback(url: str) -> bool:
    return ports.is_loopback(urlsplit(url).hostname or "")


def is_secure(url: str) -> bool:
    """Whether tokens and keys may travel to and from this URL."""
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and (
            parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url))
        )
    except ValueError:
        return False


def base_url(public_url: str) -> str:
    """The gateway's root, also where its public URL was given with `/mcp`."""
    return public_url.rstrip("/").removesuffix("/mcp")


def loopback_aliases(base: str) -> list[str]:
    """The spellings under which clients reach this URL."""
    if not is_loopback(base):
        return [base]
    parts = urlsplit(base)
    port = f":{parts.port}" if parts.port else ""
    return [
        base,
        *(f"{parts.scheme}://{host}{port}{parts.path}" for host in ("127.0.0.1", "localhost", "[::1]")),
    ]


def may_name(server: str, value: object) -> bool:
    """A server elsewhere must not send the gateway to an address that only this machine can reach."""
    if not (isinstance(value, str) and is_secure(value)):
        return True
    return not is_link_local(urlsplit(value).hostname or "") and (
        is_loopback(server) or not is_loopback(value)
    )


@cache
def _tls(ca: str) -> ssl.SSLContext:
    """Runs in a thread: the import and the context each take far longer than a call may be held up."""
    import httpx

    from toolway.net import clients

    context = ssl.create_default_context(cadata=ca or None)
    clients.async_client(context)
    httpx.AsyncHTTPTransport(verify=context)
    return context


class OAuthHttp:
    """Follows no redirect, keeps no cookie and repeats no request."""

    def __init__(self, ca: str = "") -> None:
        self._ca = ca

    async def request(self, method: str, url: str, **parts: Any) -> tuple[int, dict[str, Any]]:
        """The status, and the reply's JSON object or else an empty one. `parts` are httpx's."""
        body = bytearray()
        async with self._open(method, url, parts) as reply:
            async for chunk in reply.aiter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise Unreachable(f"the reply of {shown(url)} is over {MAX_REPLY_BYTES} bytes")
        try:
            return reply.status_code, msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, ValueError, RecursionError):
            return reply.status_code, {}

    async def head_of(self, method: str, url: str, **parts: Any) -> tuple[int, dict[str, str]]:
        """The status and headers of a reply whose body, perhaps an endless stream, is left unread."""
        async with self._open(method, url, parts) as reply:
            return reply.status_code, dict(reply.headers)

    async def metadata(
        self, issuer: str, *, openid_first: bool = True, aliases: Collection[str] = ()
    ) -> dict[str, Any]:
        """The server's description of itself, which must name `issuer` or one of its `aliases`.

        Where a server has two documents, OpenID Connect's says more about ID tokens, and RFC 8414's more
        about registration. MCP puts the latter first.
        """
        parts = urlsplit(issuer.rstrip("/"))
        root = f"{parts.scheme}://{parts.netloc}/.well-known"
        openid = f"{parts.geturl()}/.well-known/openid-configuration"
        urls = [f"{root}/oauth-authorization-server{parts.path}", f"{root}/openid-configuration{parts.path}"]
        failures: list[Unreachable] = []
        for url in dict.fromkeys([openid, *urls] if openid_first else [*urls, openid]):
            status, document = await self.request("GET", url)
            if status == 200 and isinstance(named := document.get("issuer"), str):
                if named == issuer or named in aliases:
                    return {name: value for name, value in document.items() if may_name(issuer, value)}
                failures.append(OtherIssuer(f"{url} names the issuer {named!r:.300}, not {issuer!r}"))
            elif is_down(status):
                failures.append(Unreachable(f"{url} answered HTTP {status}"))
        raise failures[0] if failures else Unusable(f"{issuer} publishes no metadata")

    @contextlib.asynccontextmanager
    async def _open(self, method: str, url: str, parts: dict[str, Any]) -> AsyncIterator["httpx.Response"]:
        if not isinstance(url, str) or not is_secure(url):
            raise Unusable(f"{url} is neither HTTPS nor on loopback")
        try:
            context = await asyncio.to_thread(_tls, self._ca)
        except ssl.SSLError:
            raise Unusable("`ca` holds no PEM certificate") from None
        import httpx

        from toolway.net import clients

        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                clients.async_client(
                    verify=context,
                    # Read raw and uncompressed, so that the size limit holds.
                    headers={"accept": "application/json", "accept-encoding": "identity"},
                    timeout=None,
                ) as client,
                client.stream(method, url, **parts) as reply,
            ):
                yield reply
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            detail = (
                error if isinstance(error, httpx.ConnectError | httpx.ProxyError) else type(error).__name__
            )
            raise Unreachable(f"{shown(url)}: {detail}") from None
