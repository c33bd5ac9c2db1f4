"""Serves the requests that other workers pass on. Each is authenticated again, as if it had come directly."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Container, Coroutine
from typing import Any, Protocol

from dataplane.background import spawn
from dataplane.http.asgi import Event, Request, Response
from dataplane.peers import Peer, frames
from dataplane.peers.client import GREETING_SECONDS
from dataplane.peers.frames import BROKEN, DECLINED, Borrow, Find, Part, ReadHeld, frame, next_frame
from toolway.options import Tls
from toolway.secrets.sealing import BadSeal, KeyRing

LINGER_SECONDS = 0.5

Handler = Callable[[Request, Response], Coroutine[Any, Any, None]]
HeldHandler = Callable[[ReadHeld], Coroutine[Any, Any, bytes]]


class OwnSessions(Protocol):
    me: Peer
    keys: KeyRing

    @property
    def sessions(self) -> Container[str]: ...


class _Turn:
    """One forwarded request's `receive` and `send`."""

    __slots__ = ("_head", "_writer", "over")

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._head: Event | None = None
        self.over = asyncio.Event()

    async def receive(self) -> Event:
        await self.over.wait()
        return {"type": "http.disconnect"}

    async def send(self, event: Event) -> None:
        if event["type"] == "http.response.start":
            self._head = event
        elif not self.over.is_set() and not self._writer.is_closing():
            head, self._head, more = self._head or {}, None, event.get("more_body", False)
            self._writer.write(
                frame(Part(head.get("status", 0), head.get("headers", []), event["body"], more))
            )
            if not more:
                self.over.set()
            # The request keeps its part of its caller's share until the other worker has taken the response.
            with contextlib.suppress(OSError):
                await self._writer.drain()


class PeerServer:
    def __init__(
        self,
        table: OwnSessions,
        handle: Handler,
        read_held: HeldHandler,
        lend: Callable[[Borrow], float] = lambda _: 0,
    ) -> None:
        self._table, self._handle, self._read_held, self._lend = table, handle, read_held, lend
        self._turns: dict[asyncio.StreamWriter, _Turn | None] = {}
        self._closing = False

    async def start(self, listener: socket.socket, tls: Tls) -> None:
        self._server = await frames.start_server(self._serve, listener, tls, GREETING_SECONDS)

    async def close(self) -> None:
        """A request that crosses the closing finds itself declined, and is not lost.

        Each connection is told so and then left open for a moment, since closing it with a request
        unread would reset it, and the reset would overtake the refusal.
        """
        self._server.close()
        self._closing = True
        await asyncio.gather(*(self._decline(writer, turn) for writer, turn in self._turns.items()))

    @staticmethod
    async def _decline(writer: asyncio.StreamWriter, turn: _Turn | None) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            async with asyncio.timeout(GREETING_SECONDS):
                if turn:
                    await turn.over.wait()
                if not writer.is_closing():
                    writer.write(frame(Part(DECLINED)))
                    await writer.drain()
                    await asyncio.sleep(LINGER_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._turns[writer] = None
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                greeting = await next_frame(reader, frames.MAX_GREETING_BYTES)
            self._table.keys.open(greeting, frames.greeting_purpose(self._table.me.id))
            if not self._closing:
                writer.write(frame(Part()))
                await self._take_requests(reader, writer)
        except (*BROKEN, BadSeal):
            pass
        finally:
            if turn := self._turns.pop(writer):
                turn.over.set()
            writer.close()

    async def _take_requests(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while True:
            asked = frames.read_request(await next_frame(reader))
            if self._closing:
                continue
            if isinstance(asked, Find):
                writer.write(frame(Part(200 if asked.session_id in self._table.sessions else 404)))
                continue
            if isinstance(asked, Borrow):
                writer.write(frame(Part(200, body=b"%r" % self._lend(asked))))
                continue
            if isinstance(asked, ReadHeld):
                writer.write(frame(Part(200, body=await self._read_held(asked))))
                await writer.drain()
                continue
            request = Request(asked.method, asked.path, asked.query, asked.headers, asked.address)
            request.body, request.forwarded = asked.body, True
            turn = self._turns[writer] = _Turn(writer)
            spawn(self._handle(request, Response(turn.receive, turn.send)))
