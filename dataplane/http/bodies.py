"""Reads request bodies, within a budget for the requests and unread responses that a worker holds."""

import asyncio

from dataplane.http.asgi import Event, HttpError, Receive, Request
from dataplane.sessions.directory import unavailable

# Past this a request gets 503 with a retry time.
MAX_HELD_BYTES = 256 * 1024 * 1024
# What a request in flight takes beside its body. It caps small requests at about 16,000 at a time.
REQUEST_BYTES = 16 * 1024
# A client that sends or reads nothing of a body for this long loses its connection, and its share.
STALL_SECONDS = 60


class BodyBudget:
    def __init__(self) -> None:
        self.held = 0

    def release(self, request: Request) -> None:
        self.held -= request.held
        request.held = 0

    async def read(self, request: Request, receive: Receive, limit: int) -> None:
        declared = int(request.headers.get(b"content-length", 0))
        chunks: list[bytes] = []
        size, more = 0, True
        while more:
            if max(size, declared) > limit:
                raise HttpError(413, f"The body is larger than {limit // 1024:,} KiB")
            if self.held + max(declared - size, 0) > MAX_HELD_BYTES:
                raise unavailable("This worker is overloaded")
            event = await (_next_part(receive) if chunks else receive())
            if event["type"] == "http.disconnect":
                raise HttpError(400, "The body was cut short")
            chunks.append(event["body"])
            size += len(event["body"])
            more = event["more_body"] or size > limit
            # Only bytes that have arrived count, so that a promise of a large body reserves nothing.
            self.held += size + REQUEST_BYTES - request.held
            request.held = size + REQUEST_BYTES
        request.body = b"".join(chunks)


async def _next_part(receive: Receive) -> Event:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await receive()
    except TimeoutError:
        raise HttpError(408, "The body stopped arriving", [(b"connection", b"close")]) from None
