"""Reads request bodies, within a budget for the requests and unread responses that a worker holds."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from dataplane.http.asgi import HttpError, Receive, Request, unavailable

# Past this a request gets 503 with a retry time.
MAX_HELD_BYTES = 256 * 1024 * 1024
# What a request in flight takes beside its body. It caps small requests at about 16,000 at a time.
REQUEST_BYTES = 16 * 1024
# A client that sends or reads nothing of a body for this long loses its connection, and its share.
STALL_SECONDS = 60
_ENDED = math.inf


class BodyBudget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.held = 0
        self._clock = clock
        # Since when each task has waited for more of its body. A timer for each would cost every call.
        self._waiting: dict[asyncio.Task[Any], float] = {}

    def release(self, request: Request) -> None:
        self.held -= request.held
        request.held = 0

    async def read(self, request: Request, receive: Receive, limit: int) -> None:
        declared = int(request.headers.get(b"content-length", 0))
        chunks: list[bytes] = []
        size, more, task = 0, True, asyncio.current_task()
        assert task
        while more:
            if max(size, declared) > limit:
                raise HttpError(413, f"The body is larger than {limit // 1024:,} KiB")
            if self.held + max(declared - size, 0) > MAX_HELD_BYTES:
                raise unavailable("This worker is overloaded")
            self._waiting[task] = self._clock()
            try:
                event = await receive()
            except asyncio.CancelledError:
                if self._waiting[task] != _ENDED or task.uncancel():
                    raise
                raise HttpError(408, "The body stopped arriving", [(b"connection", b"close")]) from None
            finally:
                del self._waiting[task]
            if event["type"] == "http.disconnect":
                raise HttpError(400, "The body was cut short")
            chunks.append(event["body"])
            size += len(event["body"])
            more = event["more_body"] or size > limit
            # Only bytes that have arrived count, so that a promise of a large body reserves nothing.
            self.held += size + REQUEST_BYTES - request.held
            request.held = size + REQUEST_BYTES
        request.body = b"".join(chunks)

    def end_stalled(self) -> None:
        """Refuse each request whose body has stopped arriving, or never began to."""
        cutoff = self._clock() - STALL_SECONDS
        for task, since in self._waiting.items():
            if since <= cutoff:
                self._waiting[task] = _ENDED
                task.cancel()
