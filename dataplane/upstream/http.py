"""A backend's HTTP client: keep-alive pools over `connection.py`.

It sends a request once and its URL as given, keeps no cookies, and follows a redirect only within
the origin. A `BackendError` from it says exactly whether the request was sent.
"""

import asyncio
import functools
import re
import string
from collections.abc import Mapping
from urllib.parse import quote, urljoin

from dataplane.errors import BackendError, Refused
from dataplane.upstream.connection import MAX_REPLY_BYTES, Connection, Response
from dataplane.upstream.dialer import Dialer, Origin, proxy_for, same_origin
from dataplane.upstream.errors import Unreachable
from toolway.v1.backend_pb2 import Backend

__all__ = ["MAX_REPLY_BYTES", "UNAVAILABLE", "HttpClient", "Response", "same_origin"]

# A request that crosses the backend's closing of an idle connection is lost, and cannot be repeated.
# uvicorn, Node and Apache close after 5 s, so a connection is given up before that.
IDLE_SECONDS = 4.0
# Ends a redirect loop.
MAX_REDIRECTS = 5
# What a replica, or the balancer in front of it, answers when it cannot serve anyone.
UNAVAILABLE = frozenset({502, 503, 504})

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# Whoever set these could address another host or append a second request.
_FRAMING = frozenset({"host", "content-length", "transfer-encoding", "connection", "upgrade", "expect", "te"})
_ORIGIN = re.compile(r"[^/]*//[^/?#]*")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


@functools.lru_cache(maxsize=1024)
def _header_key(name: str) -> str:
    """The name in lower case, or "" for a header that only this module may set."""
    if not _TOKEN.fullmatch(name):
        raise Refused(f"{name!r} cannot be the name of an HTTP header")
    return "" if name.lower() in _FRAMING else name.lower()


class _Pool:
    """The connections to one origin. It holds no more than its callers had in use at once."""

    def __init__(self, url: str, dialer: Dialer) -> None:
        self._dialer, self._loop = dialer, asyncio.get_running_loop()
        self._origin = origin = Origin(url)
        self._proxy = proxy = proxy_for(origin)
        self._all: set[Connection] = set()
        # Each with the time at which it is closed, oldest first.
        self._idle: dict[Connection, float] = {}
        self._ending: dict[Connection, float] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._prefix = ""
        self._lines = {"host": f"Host: {origin.host_header}\r\n", "user-agent": "User-Agent: toolway\r\n"}
        if origin.authorization:
            self._lines["authorization"] = f"Authorization: {origin.authorization}\r\n"
        if proxy and origin.scheme == "http":
            self._prefix = f"http://{origin.host_header}"
            if proxy.authorization:
                self._lines["proxy-authorization"] = f"Proxy-Authorization: {proxy.authorization}\r\n"

    def message(self, method: str, target: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
        if not (target.isascii() and target.isprintable()) or " " in target or "#" in target:
            target = quote(target.partition("#")[0], safe=string.punctuation)
        if target[:1] != "/":
            target = "/" + target
        lines = self._lines.copy()
        for name, value in headers.items():
            if not value.isprintable() and _CONTROL.search(value):
                raise Refused(f"The header {name} cannot hold a line break or another control character")
            if key := _header_key(name):
                lines[key] = f"{name}: {value}\r\n"
        if body is not None or method in ("POST", "PUT", "PATCH"):
            lines["content-length"] = f"Content-Length: {len(body or b'')}\r\n"
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{''.join(lines.values())}\r\n".encode()
        return head + body if body else head

    def take(self) -> Connection | None:
        while self._idle:
            connection, until = self._idle.popitem()
            if until > self._loop.time() and not connection.transport.is_closing():
                return connection
            connection.abort()
        return None

    async def open(self) -> Connection:
        new = functools.partial(Connection, self._rest, self._lost)
        connection = await self._dialer.dial(self._origin, self._proxy, new)
        if connection.transport.is_closing():
            raise Unreachable("The backend closed the connection", sent=False)
        self._all.add(connection)
        return connection

    def _rest(self, connection: Connection) -> None:
        if connection.response:
            self._ending[connection] = self._loop.time() + IDLE_SECONDS
        else:
            self._ending.pop(connection, None)
            self._idle[connection] = self._loop.time() + IDLE_SECONDS
        if self._sweep is None:
            self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_idle)

    def _lost(self, connection: Connection) -> None:
        self._all.discard(connection)
        self._idle.pop(connection, None)
        self._ending.pop(connection, None)

    def _close_idle(self) -> None:
        now = self._loop.time()
        for connection, until in [*self._idle.items(), *self._ending.items()]:
            if until <= now:
                connection.abort()
        self._sweep = self._loop.call_later(1, self._close_idle) if self._idle or self._ending else None

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for connection in list(self._all):
            connection.abort(BackendError("The backend was removed or changed", sent=True))


class HttpClient:
    def __init__(self, config: Backend) -> None:
        self._dialer = Dialer(config)
        self._pools: dict[str, _Pool] = {}

    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """A reply with its whole `body`. To let the backend compress it, send `Accept-Encoding: gzip`."""
        response = await self.stream(method, url, headers, body)
        await response.read()
        return response

    async def stream(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None, hops: int = 0
    ) -> Response:
        """A reply whose head has arrived. Raises `Refused` for a header that cannot be sent."""
        origin = match[0] if (match := _ORIGIN.match(url)) else ""
        pool = self._pools.get(origin) or self._new_pool(origin)
        message = pool.message(method, url[len(origin) :], headers, body)
        response = await (pool.take() or await pool.open()).send(method, url, message)
        if response.status in _REDIRECTS and hops < MAX_REDIRECTS:
            return await self._follow(response, method, headers, body, hops)
        return response

    def _new_pool(self, origin: str) -> _Pool:
        try:
            pool = self._pools[origin] = _Pool(origin, self._dialer)
        except ValueError as error:
            raise BackendError(f"The backend's or the proxy's URL is wrong: {error}", sent=False) from None
        return pool

    async def _follow(
        self, response: Response, method: str, headers: Mapping[str, str], body: bytes | None, hops: int
    ) -> Response:
        try:
            url = urljoin(response.url, response.headers["location"])
        except (KeyError, ValueError):
            return response
        repeats = response.status in (307, 308) or method in ("GET", "HEAD")
        # After a 301 or 302 nobody knows whether a write took place.
        if not same_origin(url, response.url) or not (repeats or response.status == 303):
            return response
        response.discard()
        if repeats:
            return await self.stream(method, url, headers, body, hops + 1)
        try:
            return await self.stream("GET", url, headers, None, hops + 1)
        except BackendError as error:
            error.sent = True
            raise

    async def probe(self, url: str) -> bool:
        """Whether a replica answers at all. The request carries no credential and changes nothing."""
        try:
            response = await self.stream("OPTIONS", url, {})
        except BackendError:
            return False
        response.discard()
        return response.status not in UNAVAILABLE

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        self._pools.clear()
