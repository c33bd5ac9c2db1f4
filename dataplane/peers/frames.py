"""The wire between workers: length-prefixed MessagePack over TCP or TLS.

A connection opens with a sealed greeting and then carries one request at a time, so a slow
client slows only its own connection, and closing it says that the client has left. HTTP would
cost a forwarded call as much again as the call itself, and cannot say that a request was not run.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from dataplane.fairness.memory import Hold
from toolway.net.ports import BACKLOG
from toolway.options import Tls

# What can go wrong with a connection.
BROKEN = (OSError, asyncio.IncompleteReadError, msgspec.DecodeError)
# Before the greeting is checked, nothing larger is read.
MAX_GREETING_BYTES = 256


class Forwarded(msgspec.Struct, array_like=True, tag=0, gc=False):
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    body: bytes
    address: str = ""


class Find(msgspec.Struct, array_like=True, tag=1, gc=False):
    """Do you own this session? Asked only while the store cannot say."""

    session_id: str


class ReadHeld(msgspec.Struct, array_like=True, tag=2, gc=False):
    """A read of a held result: a part of it, the whole of it for a script, or one of its files."""

    id: str
    select: str | None = None
    offset: int | None = None
    whole: bool = False
    file: int | None = None
    # The caller's token, by which the worker that holds the result authenticates the read.
    token: str | None = None


class Borrow(msgspec.Struct, array_like=True, tag=10, gc=False):
    """Lend me tokens from your part of a rate limit. The reply's body is their number, as text."""

    limit: str
    key: str
    wanted: float
    # The lender need not go below this.
    kept: float


class Part(msgspec.Struct, array_like=True, gc=False):
    """Of a response. Only the first has a status and headers."""

    status: int = 0
    headers: list[tuple[bytes, bytes]] = []
    body: bytes = b""
    more: bool = False


# As a status: the request had no effect, and must go to another worker.
DECLINED = 421

read_request = msgspec.msgpack.Decoder(Forwarded | Find | ReadHeld | Borrow).decode
read_part = msgspec.msgpack.Decoder(Part).decode
_encode = msgspec.msgpack.Encoder().encode


def frame(value: Any) -> bytes:
    data = _encode(value)
    return len(data).to_bytes(4) + data


async def next_frame(reader: asyncio.StreamReader, limit: int = 2**32, hold: Hold | None = None) -> bytes:
    """With `hold`, a large frame is read only once its caller has room for it."""
    size = int.from_bytes(await reader.readexactly(4))
    if size > limit:
        raise ConnectionError("the frame is too large")
    if hold and size > hold.size:
        await hold.wait_for(size - hold.size)
    return await reader.readexactly(size)


def greeting_purpose(worker_id: str) -> bytes:
    """A greeting is for one worker, so that a successor at the same address turns it down."""
    return b"peer " + worker_id.encode()


def tls_context(tls: Tls, *, server: bool) -> ssl.SSLContext | None:
    if not tls.cert:
        return None
    context = ssl.create_default_context(
        ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH, cafile=tls.ca
    )
    context.load_cert_chain(tls.cert, tls.key)
    if server and tls.ca:
        context.verify_mode = ssl.CERT_REQUIRED
    # Workers come and go at addresses that no certificate names. The cluster's own CA vouches for them.
    if not server and tls.ca:
        context.check_hostname = False
    return context


async def start_server(
    serve: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    listener: socket.socket,
    tls: Tls,
    handshake_seconds: float,
) -> asyncio.Server:
    context = tls_context(tls, server=True)
    return await asyncio.start_server(
        serve,
        sock=listener,
        backlog=BACKLOG,
        ssl=context,
        ssl_handshake_timeout=handshake_seconds if context else None,
    )
