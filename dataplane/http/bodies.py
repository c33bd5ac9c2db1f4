"""Reads request bodies, within each caller's share of the worker's memory."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import msgspec

from dataplane.fairness.memory import Hold, Memory
from dataplane.http.asgi import CLOSE, HttpError, Receive, Request, unavailable
from dataplane.protocol.jsonrpc import most_values
from dataplane.protocol.methods import RUNS_TOOL

# What a request in flight takes beside its body. It caps one caller at about 16,000 small requests at a time.
REQUEST_BYTES = 16 * 1024
# A client that sends or reads nothing of a body for this long loses its connection, and its share.
STALL_SECONDS = 60
# So does one that trickles a body, once it has fallen that far behind this rate.
MIN_BYTES_PER_SECOND = 1024
# Parsing this many JSON values takes about 50 ms and 40 MB.
MAX_VALUES = 500_000
_ENDED = math.inf


class _Params(msgspec.Struct):
    arguments: msgspec.Raw = msgspec.Raw()


class _Message(msgspec.Struct):
    method: str = ""
    params: _Params = msgspec.field(default_factory=_Params)


def _check_values(body: bytes) -> None:
    """Only a tool's arguments may be numerous, since they alone are never parsed on the event loop."""
    arguments = msgspec.Raw()
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        message = msgspec.json.decode(body, type=_Message)
        arguments = message.params.arguments if message.method in RUNS_TOOL else arguments
    if (
        len(body) - len(arguments) > MAX_VALUES
        and most_values(body) - most_values(bytes(arguments)) > MAX_VALUES
    ):
        raise HttpError(
            413, f"Outside a tool's arguments, a body may have {MAX_VALUES:,} commas and brackets"
        )


def _over_share() -> HttpError:
    return unavailable("This caller's requests and unread responses fill their share of the worker's memory")


class Bodies:
    def __init__(self, memory: Memory, clock: Callable[[], float] = time.monotonic) -> None:
        self._memory, self._clock = memory, clock
        # Since when each task has waited for more of its body. A timer for each would cost every call.
        self._waiting: dict[asyncio.Task[Any], float] = {}

    def admit(self, request: Request, subject: str) -> Hold:
        """Count a request towards its caller's share, until `request.release`."""
        hold = request.hold = Hold(self._memory, subject)
        if not self._memory.take(hold, REQUEST_BYTES + len(request.body)):
            raise _over_share()
        return hold

    async def read(self, request: Request, receive: Receive, limit: int, subject: str) -> None:
        declared = int(request.headers.get(b"content-length", 0))
        chunks: list[bytes] = []
        size, more, task = 0, True, asyncio.current_task()
        assert task
        hold, since = self.admit(request, subject), self._clock()
        while more:
            if size > limit or declared > limit:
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
        if size > MAX_VALUES:
            _check_values(request.body)

    def end_stalled(self) -> None:
        """Refuse each request whose body has stopped arriving, or never began to."""
        cutoff = self._clock() - STALL_SECONDS
        for task, since in self._waiting.items():
            if since <= cutoff:
                self._waiting[task] = _ENDED
                task.cancel()
