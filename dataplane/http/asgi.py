"""One HTTP request and its response, over ASGI."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, Protocol

import msgspec

from dataplane.errors import INVALID_REQUEST, OVERLOADED, RpcError
from dataplane.fairness.memory import Hold
from dataplane.protocol.jsonrpc import RequestId, failure, one_line
from toolway.cooperative import paced

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

# In a scope's `state`: the function that tells the connection which caller it serves.
ADMITTED = "admitted"
CLOSE = ((b"connection", b"close"),)
KEEP_ALIVE = b": keep-alive\n\n"
_JSON = (b"content-type", b"application/json")
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def event(data: bytes, name: bytes = b"message") -> bytes:
    """A server-sent event. No data gives a keep-alive."""
    if not data:
        return KEEP_ALIVE
    return b"event: %b\ndata: %b\n\n" % (name, one_line(data))


class Outlet(Protocol):
    """Where a request's messages go: its HTTP response, its place in a batch, or a session's stream."""

    async def emit(self, message: bytes) -> bool:
        """Send a message ahead of the reply. False if this outlet cannot. An empty one is a keep-alive."""

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        """A cancelled request has no reply."""


class HttpError(Exception):
    """A refusal by the transport. Its body is a JSON-RPC error, which clients show."""

    def __init__(
        self,
        status: int,
        error: RpcError | str,
        headers: Headers = (),
        request_id: RequestId | None = None,
    ) -> None:
        error = RpcError(INVALID_REQUEST, error) if isinstance(error, str) else error
        super().__init__(error.message)
        self.status, self.headers, self.body = status, headers, failure(request_id, error)


def unavailable(reason: str) -> HttpError:
    """Never a 404, from which the official clients do not recover."""
    return HttpError(503, RpcError(OVERLOADED, f"{reason}. Try again."), [(b"retry-after", b"1")])


class Request(msgspec.Struct, eq=False):
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    # The IP address of whoever opened the connection.
    address: str = ""
    body: bytes = b""
    # What it takes of its caller's share of memory, with the replies to it.
    hold: Hold | None = None
    # It came from another worker, so it goes no further.
    forwarded: bool = False
    # The ids of the workers that could not be reached with it, or would not take it.
    avoid: tuple[str, ...] = ()

    def release(self) -> None:
        if self.hold:
            self.hold.release()
            self.hold = None

    @property
    def host(self) -> str:
        return self.headers.get(b"host", b"").decode("latin-1")

    @property
    def token(self) -> str | None:
        """The bearer token. Any other `Authorization` gives one that matches nobody."""
        value = self.headers.get(b"authorization")
        if value is None:
            return None
        return value[7:].strip().decode("latin-1") if value[:7].lower() == b"bearer " else ""


class Response(msgspec.Struct, eq=False):
    """Plain JSON unless something is sent ahead of the reply: some clients refuse large events."""

    receive: Receive
    send: Send
    # Added to whatever is sent.
    headers: tuple[tuple[bytes, bytes], ...] = ()
    may_stream: bool = True
    streaming: bool = False
    done: bool = False
    # The client hung up first. Known only once `abandoned` has said so.
    left: bool = False

    async def whole(self, status: int, body: bytes = b"", headers: Headers = (_JSON,)) -> None:
        self.done = True
        head = [(b"content-length", b"%d" % len(body)), *headers, *self.headers]
        await self.send({"type": "http.response.start", "status": status, "headers": head})
        await self.send({"type": "http.response.body", "body": body})

    async def in_pieces(self, json: Iterable[bytes]) -> None:
        """As `whole`. Each piece is made when the client is ready for it, and other calls run between."""
        self.done = True
        await self.send({"type": "http.response.start", "status": 200, "headers": [_JSON, *self.headers]})
        async for piece in paced(json):
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})
        await self.send({"type": "http.response.body", "body": b""})

    async def refuse(self, error: HttpError) -> None:
        await self.whole(error.status, error.body, (_JSON, *error.headers))

    async def write(self, chunk: bytes, *, last: bool = False) -> None:
        """Add to the event stream, which the first chunk opens. Waits while the client is slow."""
        if self.done:
            return
        self.done = last
        if not self.streaming:
            self.streaming = True
            await self.send(
                {"type": "http.response.start", "status": 200, "headers": [*_STREAM, *self.headers]}
            )
        await self.send({"type": "http.response.body", "body": chunk, "more_body": not last})

    async def emit(self, message: bytes) -> bool:
        if self.may_stream:
            await self.write(event(message))
        return self.may_stream

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        if reply is None or self.streaming:
            await self.write(event(reply) if reply else KEEP_ALIVE, last=True)
        else:
            await self.whole(status, reply)

    async def abandoned(self) -> bool:
        """Wait for the response to end, and say whether the client left before it did."""
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self.left = not self.done
        return self.left
