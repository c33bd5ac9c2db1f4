"""One HTTP/1.1 connection to a backend: llhttp parses, and this hands its events to a waiting task.

A reply that arrives in one packet wakes its task once, already whole, and the connection is back
in its pool before that.
"""

import asyncio
import zlib
from collections.abc import Callable
from typing import cast

import httptools

from dataplane.errors import BackendError
from dataplane.upstream.errors import TooLarge, Unreachable

# Protects the worker's memory from one reply, event or stdio line, after decompression. Three
# times the largest result that clients are known to take.
MAX_REPLY_BYTES = 64 << 20
# Protects memory from a head that never ends. nginx allows a backend 8 KiB and Envoy 60 KiB.
MAX_HEAD_BYTES = 256 << 10
# Reading stops at this much unread body, so that a slow reader slows its backend and holds no more.
MAX_UNREAD_BYTES = 1 << 20

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Response:
    """A reply whose head has arrived. `body` is set by `read`. Close it unless it was read to the end."""

    __slots__ = ("_chunks", "_error", "_link", "_unread", "_waiter", "body", "headers", "status", "url")

    def __init__(self, connection: "Connection", url: str) -> None:
        self.url = url
        self.status = 0
        # Names in lower case.
        self.headers: dict[str, str] = {}
        self.body = b""
        # None once the reply has ended.
        self._link: Connection | None = connection
        self._chunks: list[bytes] = []
        self._unread = 0
        self._error: BackendError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def chunk(self) -> bytes:
        """What has arrived of the body since the last call, or b"" at its end."""
        while not self._chunks:
            if self._error:
                raise self._error
            if self._link is None:
                return b""
            await self._arrival(self._link)
        data = b"".join(self._chunks)
        self._chunks.clear()
        if self._link and self._unread > MAX_UNREAD_BYTES:
            self._link.transport.resume_reading()
        self._unread = 0
        return data

    async def read(self) -> bytes:
        """The whole body, decompressed."""
        if self._link is None and self._error is None:
            body = b"".join(self._chunks)
        else:
            body = await self._rest()
        if body and "content-encoding" in self.headers:
            body = _decompress(body, self.headers["content-encoding"].lower())
        self.body = body
        return body

    def close(self) -> None:
        """Hang up, if the reply has not ended."""
        if self._link:
            self._link.abort(Unreachable("The request to the backend was ended", sent=True))

    def discard(self) -> None:
        """Lose interest in a reply that is about to end, keeping its connection if it does."""
        if self._link:
            self._link.rest(self._link)

    async def _rest(self) -> bytes:
        parts, size = [], 0
        try:
            while data := await self.chunk():
                size += len(data)
                if size > MAX_REPLY_BYTES:
                    raise TooLarge(MAX_REPLY_BYTES)
                parts.append(data)
        finally:
            self.close()
        return b"".join(parts)

    def _arrival(self, connection: "Connection") -> asyncio.Future[None]:
        self._waiter = waiter = connection.loop.create_future()
        return waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "x-gzip", "deflate"):
        return body
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(body, MAX_REPLY_BYTES + 1)
    except zlib.error:
        raise BackendError(f"The backend's reply is not valid {encoding}", sent=True) from None
    if len(body) > MAX_REPLY_BYTES:
        raise TooLarge(MAX_REPLY_BYTES)
    if not inflater.eof:
        raise BackendError(f"The backend's {encoding} reply is cut short", sent=True)
    return body


class Connection(asyncio.Protocol):
    """Carries one request at a time. It calls `rest` when nobody is waiting on it, and `lost` at its end."""

    transport: asyncio.Transport

    def __init__(self, rest: Callable[["Connection"], None], lost: Callable[["Connection"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.rest, self._lost = rest, lost
        self.response: Response | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._method = ""
        self._head_bytes = 0

    async def send(self, method: str, url: str, message: bytes) -> Response:
        self.response = response = Response(self, url)
        self._method, self._head_bytes = method, 0
        self.transport.write(message)
        try:
            await response._arrival(self)
        except asyncio.CancelledError:
            response.close()
            raise
        if response._error and not response.status:
            raise response._error
        return response

    def abort(self, error: BackendError | None = None) -> None:
        self._end(error)
        self.transport.abort()

    def _end(self, error: BackendError | None) -> None:
        if response := self.response:
            self.response = response._link = None
            response._error = error
            response._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost(self)
        if response := self.response:
            framed = "content-length" in response.headers or "transfer-encoding" in response.headers
            whole = response.status and not framed and error is None
            self._end(None if whole else Unreachable("The backend closed the connection", sent=True))

    def data_received(self, data: bytes) -> None:
        response = self.response
        if response is None:
            return self.abort()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.abort(Unreachable("The backend's reply is not valid HTTP", sent=True))
        if self.response is None:
            return None
        if not response.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.abort(BackendError("The backend's reply has too many headers", sent=True))
            return None
        if response._unread > MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        return response._wake()

    # The parser's events. With no request in flight they raise, which ends the connection.

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self.response
        headers, key, text = self.response.headers, name.decode().lower(), value.decode("latin-1").rstrip()
        headers[key] = f"{headers[key]}, {text}" if headers.get(key, text) != text else text

    def on_headers_complete(self) -> None:
        assert self.response
        status = self._parser.get_status_code()
        if status < 200:
            self.response.headers.clear()
            return
        self.response.status = status
        # The parser cannot be told that these have no body, whatever their headers say.
        if self._method == "HEAD":
            self.abort()
        elif self._method == "CONNECT":
            self._end(None)
            self._parser = httptools.HttpResponseParser(self)

    def on_body(self, data: bytes) -> None:
        assert self.response
        self.response._chunks.append(data)
        self.response._unread += len(data)

    def on_message_complete(self) -> None:
        if self.response and self.response.status:
            self._end(None)
            # A reply can overtake a long request, whose rest the backend would read as the next one.
            if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
                self.rest(self)
            else:
                self.transport.abort()
