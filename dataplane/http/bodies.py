"""Reads request bodies, within each caller's share of the worker's memory."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from dataplane.fairness.memory import Hold, Memory
from dataplane.http.asgi import CLOSE, HttpError, Receive, Request, unavailable

# What a request in flight takes beside its body. It caps one caller at about 16,000 small requests at a time.
REQUEST_BYTES = 16 * 1024
# A client that sends or reads nothing of a body for this long loses its connection, and its share.
STALL_SECONDS = 60
# So does one that trickles a body, once it has fallen that far behind this rate.
MIN_BYTES_PER_SECOND = 1024
_ENDED = math.inf


def _over_share() -> HttpError:
    return unavailable("This caller's requests and unread responses fill their share of the worker's memory")


class Bodies:
    def __init__(self, memory: Memory, clock: Callable[[], float] = time.monotonic) -> None:
        self._memory, self._clock = memory, clock
        # Since when each task has waited for more of its body. A timer for each would cost every call.
        self._waiting: dict[asyncio.Task[Any], float] = {}

    def admit(self, request: Request, subject: str) -> Hold:
        """Count a request towards its caller's share, until `request.release`."""
        hold = request.hold = self._memory.hold(subject)
        if not hold.take(REQUEST_BYTES + len(request.body)):
            raise _over_share()
        return hold

    async def read(self, request: Request, receive: Receive, limit: int, subject: str) -> None:
        declared = int(request.headers.get(b"content-length", 0))
        chunks: list[bytes] = []
        size, more, task = 0, True, asyncio.current_task()
        assert task
        hold, since = self.admit(request, subject), self._clock()
        while more:
            if max(size, declared) > limit:
                raise HttpError(413, f"The body is larger than {limit // 1024:,} KiB")
            # Only bytes that have arrived count, so that a promise of a large body reserves nothing.
            if declared - size > REQUEST_BYTES and not self._memory.make_room(subject, declared - size):
                raise _over_share()
            self._waiting[task] = since
            try:
                event = await receive()
            except asyncio.CancelledError:
                if self._waiting[task] != _ENDED or task.uncancel():
                    raise
                raise HttpError(408, "The body stopped arriving", CLOSE) from None
            finally:
                del self._waiting[task]
            if event["type"] == "http.disconnect":
                raise HttpError(400, "The body was cut short")
            chunks.append(chunk := event["body"])
            size += len(chunk)
            if size > REQUEST_BYTES and not hold.take(len(chunk)):
                raise _over_share()
            if more := event["more_body"] or size > limit:
                since = min(self._clock(), since + len(chunk) / MIN_BYTES_PER_SECOND)
        request.body = b"".join(chunks)

    def end_stalled(self) -> None:
        """Refuse each request whose body has stopped arriving, or never began to."""
        cutoff = self._clock() - STALL_SECONDS
        for task, since in self._waiting.items():
            if since <= cutoff:
                self._waiting[task] = _ENDED
                task.cancel()
