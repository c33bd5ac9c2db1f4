"""One connection between an edge worker and a central one, which carries many requests at once, both ways.

A large message goes in pieces, between which others pass. It waits only for those in its own lane, which are
of about its size. Each end says something every second, since a network that drops packets closes no
connection.
"""

import abc
import asyncio
import bisect
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any

from dataplane.backends.transport.http import MAX_REPLY_BYTES
from dataplane.background import every, spawn
from dataplane.edge.messages import (
    Answer,
    BackendFault,
    Beat,
    Cancel,
    Fault,
    Message,
    News,
    Order,
    Piece,
    Reply,
    Request,
    error_of,
    fault_of,
    read_message,
)
from dataplane.errors import BACKEND_FAULTS, BackendError, RpcError
from dataplane.peers.frames import BROKEN, frame, next_frame
from toolway.v1.status_pb2 import ERROR_KIND_NO_LINK, ERROR_KIND_UNSPECIFIED

log = logging.getLogger(__name__)

BEAT_SECONDS = 1
# After the first number of silent beats a link gets no new calls, and after the second it is closed.
# An outage between the two costs no running call.
QUIET_BEATS, DEAD_BEATS = 3, 10
# A piece crosses a link of 200 kbit/s before the link counts as quiet.
PIECE_BYTES = 64 << 10
# Protects a worker's memory from the other end. A REST reply becomes a result of over twice its size.
MAX_MESSAGE_BYTES = 4 * MAX_REPLY_BYTES
# The largest message of each lane. A lane carries one at a time, so their sum bounds what is half received.
LANE_BYTES = (512 << 10, 4 << 20, 32 << 20, MAX_MESSAGE_BYTES)
_OWN_FAULT = BackendFault("A worker of the relay failed; its log says why", True, ERROR_KIND_UNSPECIFIED)


class Link(abc.ABC):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.is_closed, self.silent_beats = False, 0
        # This end's requests that wait for a reply, and the other end's that run here, each by id.
        self.waiting: dict[int, asyncio.Future[Answer | Fault | None]] = {}
        self.running: dict[int, asyncio.Task[None]] = {}
        self._turns = [asyncio.Lock() for _ in LANE_BYTES]
        self._pieces = [bytearray() for _ in LANE_BYTES]

    @abc.abstractmethod
    def answer(self, request: Request) -> Coroutine[Any, Any, Answer]:
        """Raises ConnectionError at once for a request that the other end may not make."""

    @abc.abstractmethod
    def hear(self, news: News) -> None: ...

    async def run(self) -> None:
        """Returns when the link has ended, and all that was under way on it has been stopped."""
        beating = spawn(every(BEAT_SECONDS, self._beat))
        try:
            with contextlib.suppress(*BROKEN, RpcError):
                while not self.is_closed:
                    message = read_message(await next_frame(self._reader, 2 * PIECE_BYTES))
                    self.silent_beats = 0
                    self._receive(message)
        finally:
            beating.cancel()
            self.close()

    def close(self) -> None:
        """What is still unsent is dropped, so that no call starts after its caller heard that it failed."""
        self.is_closed = True
        self._writer.transport.abort()
        for reply in self.waiting.values():
            if not reply.done():
                reply.set_result(None)
        for task in self.running.values():
            task.cancel()

    async def request(self, request: Request) -> Answer:
        """Cancelling it cancels the work at the other end."""
        if self.is_closed:
            raise _broke(sent=False)
        reply = self.waiting[request.id] = asyncio.get_running_loop().create_future()
        try:
            await self.send(request)
            outcome = await reply
        except asyncio.CancelledError:
            self.post(Cancel(request.id))
            raise
        finally:
            del self.waiting[request.id]
        if isinstance(outcome, Answer):
            return outcome
        raise error_of(outcome) if outcome else _broke(sent=True)

    async def send(self, message: Message) -> None:
        """Waits while the link is slow. On a link that has ended it does nothing."""
        data = frame(message)
        if len(data) <= PIECE_BYTES:
            await self._write(data)
            return
        if len(data) > MAX_MESSAGE_BYTES:
            too_large = f"The relay carries at most {MAX_MESSAGE_BYTES >> 20} MiB at once"
            raise BackendError(too_large, sent=not isinstance(message, Order))
        body, lane = memoryview(data)[4:], bisect.bisect_left(LANE_BYTES, len(data))
        async with self._turns[lane]:
            for start in range(0, len(body), PIECE_BYTES):
                end = start + PIECE_BYTES
                await self._write(frame(Piece(body[start:end], start == 0, end >= len(body), lane)))

    def post(self, message: Message) -> None:
        """Send without waiting."""
        if len(data := frame(message)) > PIECE_BYTES:
            spawn(self.send(message))
        elif not self._writer.is_closing():
            self._writer.write(data)

    async def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)
            if self._writer.transport.get_write_buffer_size():
                with contextlib.suppress(OSError):
                    await self._writer.drain()

    def _beat(self) -> None:
        self.silent_beats += 1
        if self.silent_beats > DEAD_BEATS:
            self.close()
        self.post(Beat())

    def _receive(self, message: Message) -> None:
        if isinstance(message, Reply):
            if (reply := self.waiting.get(message.id)) and not reply.done():
                reply.set_result(message.outcome)
        elif isinstance(message, Request):
            self._start(message)
        elif isinstance(message, Cancel):
            if task := self.running.get(message.id):
                task.cancel()
        elif isinstance(message, Piece):
            self._gather(message)
        elif not isinstance(message, Beat):
            self.hear(message)

    def _gather(self, piece: Piece) -> None:
        lane, pieces = piece.lane, self._pieces
        if not 0 <= lane < len(pieces):
            raise ConnectionError("there is no such lane")
        if piece.first:
            pieces[lane] = bytearray()
        pieces[lane] += piece.data
        if len(pieces[lane]) > LANE_BYTES[lane]:
            raise ConnectionError("the message is too large")
        if piece.last:
            message, pieces[lane] = read_message(pieces[lane]), bytearray()
            # Each level of such nesting would hold one more copy of the whole.
            if isinstance(message, Piece):
                raise ConnectionError("the pieces make up another piece")
            self._receive(message)

    def _start(self, request: Request) -> None:
        id = request.id
        if id in self.running:
            raise ConnectionError("a request came twice")
        work = self.answer(request)
        task = self.running[id] = spawn(self._reply(id, work))

        def ended(_: object) -> None:
            del self.running[id]
            # The task may have been cancelled before it began.
            work.close()

        task.add_done_callback(ended)

    async def _reply(self, id: int, work: Coroutine[Any, Any, Answer]) -> None:
        try:
            await self.send(Reply(id, await work))
        except BACKEND_FAULTS as error:
            await self.send(Reply(id, fault_of(error)))
        except Exception:
            log.exception("A relayed request failed")
            await self.send(Reply(id, _OWN_FAULT))


def _broke(*, sent: bool) -> BackendError:
    return BackendError("The link to the backend's site broke", sent=sent, kind=ERROR_KIND_NO_LINK)
