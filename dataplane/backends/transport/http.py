"""A backend's HTTP client, on aiohttp's connector and response parser.

`ClientSession` is left out: what it sets up for each request costs more than all the rest, and it
repeats idempotent requests by itself. This sends a request once and its URL as given, keeps no
cookies, and follows a redirect only within the origin. Cancelling a request closes its connection,
and a `BackendError` says whether the request may have been sent.
"""

import asyncio
import io
import re
import string
from collections.abc import Callable, Mapping
from urllib.parse import quote, urljoin

from aiohttp import ClientError, StreamReader
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.dialer import Dialer, basic_auth
from dataplane.backends.transport.errors import TooLarge, Unreachable
from dataplane.backends.transport.pool import IDLE_SECONDS, Pool, hang_up
from dataplane.backends.transport.room import SMALL_REPLY_BYTES, ReplyRoom
from dataplane.errors import BackendError, Refused
from dataplane.fairness.memory import Hold
from dataplane.http.coalescing import Outbox
from toolway.caching import remember
from toolway.net.addresses import HTTP_TOKEN, origin_of
from toolway.net.headers import CONNECTION_HEADERS, Sign
from toolway.net.proxies import proxy_for
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_CUT_OFF, ERROR_KIND_PROTOCOL
from toolway.version import VERSION

# Protects the worker's memory from one reply, event or stdio line, after decompression. Three
# times the largest result that clients are known to take.
MAX_REPLY_BYTES = 64 << 20
# For one header of a reply. Content security policies and cookies pass aiohttp's own 8 KiB.
MAX_HEADER_BYTES = 64 << 10
# Calls mostly send the same names of headers. This bounds the templates that are kept for one origin.
MAX_TEMPLATES = 256
# Ends a redirect loop.
MAX_REDIRECTS = 5
# What a replica, or the balancer in front of it, answers when it cannot serve anyone.
UNAVAILABLE = frozenset({502, 503, 504})

NO_HEADERS: Mapping[str, str] = {}

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_ORIGIN = re.compile(r"[^/]*//[^/?#]*")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
# A stream that is read after its connection has gone raises RuntimeError.
_BROKEN = (ClientError, HttpProcessingError, OSError, RuntimeError)


def same_origin(url: str, other: str) -> bool:
    try:
        return origin_of(url) == origin_of(other)
    except ValueError:
        return False


def _check_values(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if _CONTROL.search(value):
            raise Refused(f"The header {name} cannot hold a line break or another control character")


def _broken(error: Exception) -> Unreachable:
    if isinstance(error, HttpProcessingError):
        return Unreachable("The backend's reply is not valid HTTP", sent=True, kind=ERROR_KIND_PROTOCOL)
    return Unreachable(
        "The backend closed the connection, or its reply is cut short", sent=True, kind=ERROR_KIND_CUT_OFF
    )


class BackendResponse:
    """A reply whose head has arrived. `body` is set by `read`. Close or discard one that is not read."""

    __slots__ = (
        "_connection",
        "_content",
        "_pool",
        "_timer",
        "after_write",
        "body",
        "headers",
        "redact",
        "status",
        "url",
    )

    def __init__(
        self, connection: Connection, pool: Pool, head: RawResponseMessage, content: StreamReader, url: str
    ) -> None:
        # None once the reply has ended, when the connection may already serve another request.
        self._connection: Connection | None = connection
        self._pool, self._content = pool, content
        self._timer: asyncio.TimerHandle | None = None
        self.url, self.status, self.body = url, head.code, b""
        # Names in any case.
        self.headers: Mapping[str, str] = head.headers
        # Set by whoever put a credential on the request.
        self.redact: Callable[[bytes], bytes] = bytes
        # A write was redirected and may have run, so this reply's status says nothing about that write.
        self.after_write = False
        content.on_eof(self._ended)

    def _ended(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._pool.put(connection)
        if self._timer:
            self._timer.cancel()

    async def chunk(self) -> bytes:
        """What has arrived of the body since the last call, decompressed, or b"" at its end."""
        try:
            return await self._content.readany()
        except _BROKEN as error:
            self.close()
            raise _broken(error) from None

    async def read(self, deadline: Deadline | None = None, memory: Hold | None = None) -> bytes:
        """If the reading fails or is cancelled, `body` holds what had arrived.

        Each part that arrives extends the `deadline`. A large body waits for room in `memory`.
        """
        room = None
        # It grows in place. Joining a list of chunks would hold a large body twice.
        body = io.BytesIO()
        try:
            while data := await self._content.readany():
                body.write(data)
                if body.tell() > MAX_REPLY_BYTES:
                    raise TooLarge(MAX_REPLY_BYTES)
                if self._content.at_eof():
                    break
                if deadline:
                    deadline.extend()
                    if memory and body.tell() > SMALL_REPLY_BYTES:
                        room = room or ReplyRoom(memory, deadline)
                        await room.fit(max(body.tell(), self._declared_size()))
        except BaseException as error:
            self.close()
            raise _broken(error) if isinstance(error, _BROKEN) else error from None
        finally:
            self.body = body.getvalue()
        return self.body

    def _declared_size(self) -> int:
        """Room for all of a reply is taken at once, so that it does not wait half read."""
        return min(int(self.headers.get("content-length", 0)), MAX_REPLY_BYTES)

    def close(self) -> None:
        """Hang up, if the reply has not ended."""
        if self._connection:
            hang_up(self._connection)

    def discard(self) -> None:
        """Lose interest in a reply that is about to end, keeping its connection if it does."""
        if self._connection and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.close)


class _Origin:
    """What all requests to one origin have in common."""

    def __init__(self, text: str, dialer: Dialer) -> None:
        origin_of(text)
        url = URL(text)
        proxy = proxy_for(url)
        self.route, self.pool = dialer.route(url, proxy), Pool()
        self._templates: dict[tuple[str, ...], str] = {}
        self._prefix = ""
        fields = {
            "Host": url.host_port_subcomponent,
            "User-Agent": f"toolway/{VERSION}",
            "Authorization": basic_auth(url),
        }
        if proxy and url.scheme == "http":
            self._prefix = str(url.origin())
            fields["Proxy-Authorization"] = basic_auth(proxy)
        self._lines = {
            name.lower(): f"{name}: {value}\r\n".replace("{", "{{").replace("}", "}}")
            for name, value in fields.items()
            if value
        }

    def message(self, method: str, target: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
        if not (target.isascii() and target.isprintable()) or " " in target or "#" in target:
            target = quote(target.partition("#")[0], safe=string.punctuation)
        if target[:1] != "/":
            target = "/" + target
        names, values = tuple(headers), headers.values()
        if not "".join(values).isprintable():
            _check_values(headers)
        block = (self._templates.get(names) or self._template(names)).format(*values)
        if body is not None or method in ("POST", "PUT", "PATCH"):
            block = f"{block}Content-Length: {len(body or b'')}\r\n"
        head = f"{method} {self._prefix}{target} HTTP/1.1\r\n{block}\r\n".encode()
        return head + body if body else head

    def _template(self, names: tuple[str, ...]) -> str:
        """The lines of these headers, to format with their values. Of two spellings, the later is sent."""
        lines = self._lines.copy()
        for at, name in enumerate(names):
            if not HTTP_TOKEN.fullmatch(name):
                raise Refused(f"{name!r} cannot be the name of an HTTP header")
            # Only this module may set the headers that frame a message.
            if name.lower() not in CONNECTION_HEADERS:
                lines[name.lower()] = f"{name}: {{{at}}}\r\n"
        return remember(self._templates, names, "".join(lines.values()), MAX_TEMPLATES)


class HttpClient:
    def __init__(self, config: Backend) -> None:
        self._dialer, self._outbox = Dialer(config), Outbox()
        self._origins: dict[str, _Origin] = {}

    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> BackendResponse:
        """A reply with its whole `body`. To let the backend compress it, send `Accept-Encoding: gzip`."""
        response = await self.stream(method, url, headers, body)
        await response.read()
        return response

    async def stream(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        sign: Sign | None = None,
        hops: int = 0,
    ) -> BackendResponse:
        """A reply whose head has arrived. Raises `Refused` for a header that cannot be sent."""
        name = match[0] if (match := _ORIGIN.match(url)) else ""
        origin = self._origins.get(name) or self._new_origin(name)
        # Signed here, because a redirect leads to a URL that needs a signature of its own.
        fields = {**headers, **sign(method, url, headers, body)} if sign else headers
        message = origin.message(method, url[len(name) :], fields, body)
        connection = origin.pool.take() or await self._dialer.connect(origin.route)
        protocol = connection.protocol
        if protocol is None or protocol.transport is None:
            hang_up(connection)
            raise Unreachable("The backend closed the connection", sent=False, kind=ERROR_KIND_CUT_OFF)
        try:
            # A new parser costs a tenth of the request, so only HEAD and what follows it get one.
            if protocol._parser is None or protocol._skip_payload or method == "HEAD":
                protocol.set_response_params(
                    skip_payload=method == "HEAD", read_until_eof=True, max_field_size=MAX_HEADER_BYTES
                )
            self._outbox.write(protocol.transport, message)
            head, content = await protocol.read()
            while head.code < 200:
                head, content = await protocol.read()
        except BaseException as error:
            hang_up(connection)
            raise _broken(error) if isinstance(error, _BROKEN) else error from None
        response = BackendResponse(connection, origin.pool, head, content, url)
        if head.code in _REDIRECTS and hops < MAX_REDIRECTS:
            return await self._follow(response, method, headers, body, sign, hops)
        return response

    def _new_origin(self, name: str) -> _Origin:
        try:
            origin = self._origins[name] = _Origin(name, self._dialer)
        except ValueError:
            raise BackendError(
                "The backend's or the proxy's URL is not a valid HTTP URL", sent=False
            ) from None
        return origin

    async def _follow(
        self,
        response: BackendResponse,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None,
        sign: Sign | None,
        hops: int,
    ) -> BackendResponse:
        try:
            url = urljoin(response.url, response.headers["location"])
        except (KeyError, ValueError):
            return response
        repeats = response.status in (307, 308) or method in ("GET", "HEAD")
        response.after_write = response.status == 303 and not repeats
        # After a 301 or 302 nobody knows whether a write took place.
        if not same_origin(url, response.url) or not (repeats or response.status == 303):
            return response
        response.discard()
        if repeats:
            return await self.stream(method, url, headers, body, sign, hops + 1)
        try:
            response = await self.stream("GET", url, headers, None, sign, hops + 1)
        except BackendError as error:
            error.sent = True
            raise
        response.after_write = True
        return response

    async def probe(self, url: str) -> bool:
        """Whether a replica answers at all. The request carries no credential and changes nothing."""
        try:
            response = await self.stream("OPTIONS", url, {})
        except BackendError:
            return False
        response.discard()
        return response.status not in UNAVAILABLE

    async def close(self) -> None:
        for origin in self._origins.values():
            origin.pool.close()
        await self._dialer.close()
