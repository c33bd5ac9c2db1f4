"""HTTP towards authorization servers: metadata, key sets and token endpoints."""

import asyncio
import ssl
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import msgspec

from toolway.net import ports

# A call may be waiting on the answer, so a silent server must fail soon.
TIMEOUT_SECONDS = 10
# Key sets and tokens take a few KiB. A larger reply is refused unread.
MAX_REPLY_BYTES = 1 << 20


class Unreachable(Exception):
    """No usable answer came. The message is for an admin: it may hold a URL, but never a secret."""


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


def _may_name(issuer: str, value: object) -> bool:
    """A server elsewhere must not send the gateway to a port that only this machine can reach."""
    return not (isinstance(value, str) and is_secure(value) and is_loopback(value)) or is_loopback(issuer)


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
        if not isinstance(url, str) or not is_secure(url):
            raise Unreachable(f"{url} is neither HTTPS nor on loopback")
        try:
            context = await asyncio.to_thread(_tls, self._ca)
        except ssl.SSLError:
            raise Unreachable("`ca` holds no PEM certificate") from None
        import httpx

        from toolway.net import clients

        body = bytearray()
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
                async for chunk in reply.aiter_raw():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise Unreachable(f"the reply of {url} is over {MAX_REPLY_BYTES} bytes")
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            detail = (
                error if isinstance(error, httpx.ConnectError | httpx.ProxyError) else type(error).__name__
            )
            raise Unreachable(f"{url}: {detail}") from None
        try:
            return reply.status_code, msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, ValueError, RecursionError):
            return reply.status_code, {}

    async def metadata(self, issuer: str) -> dict[str, Any]:
        """The server's description of itself, by OpenID Connect Discovery or RFC 8414."""
        parts = urlsplit(issuer.rstrip("/"))
        for url in (
            f"{parts.geturl()}/.well-known/openid-configuration",
            f"{parts.scheme}://{parts.netloc}/.well-known/oauth-authorization-server{parts.path}",
        ):
            status, document = await self.request("GET", url)
            if status == 200 and "issuer" in document:
                if document["issuer"] != issuer:
                    raise Unreachable(f"{url} names the issuer {document['issuer']!r}, not {issuer!r}")
                return {name: value for name, value in document.items() if _may_name(issuer, value)}
        raise Unreachable(f"{issuer} publishes no metadata")
