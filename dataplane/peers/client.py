"""Passes requests to the workers that own their sessions."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dataplane.background import spawn
from dataplane.http.asgi import Request, Response
from dataplane.http.disconnects import Disconnects
from dataplane.peers import Peer, frames
from dataplane.peers.frames import (
    BROKEN,
    DECLINED,
    Borrow,
    Find,
    Forwarded,
    Part,
    ReadHeld,
    frame,
    next_frame,
)
from dataplane.protocol.methods import ENDLESS
from toolway.net.ports import Address
from toolway.options import Tls
from toolway.secrets.sealing import KeyRing

# A worker that does not answer a greeting in this time counts as gone, and loses its sessions.
GREETING_SECONDS = 3
# A worker that holds requests this long is greeted again, to tell slow calls from a frozen process.
CHECK_SECONDS = 1
# After a failure, requests do not wait on that worker again for this long.
DOWN_SECONDS = 2
# A call may be waiting for a loan. A worker that takes longer is not asked for one for a while.
BORROW_SECONDS, NO_LOANS_SECONDS = 1, 5
MAX_IDLE_CONNECTIONS = 64
# The connections to a worker that was sent nothing for this long are closed.
IDLE_SECONDS = 60


class PeerLost(Exception):
    """The worker failed after it had the request, which may have run."""


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class _Pool:
    """The connections to one worker."""

    def __init__(self) -> None:
        self.idle: list[_Connection] = []
        self.busy: dict[_Connection, Request] = {}
        self.down_until = self.lends_after = self.heard = 0.0
        self.watched = False

    def drop(self) -> None:
        for connection in (*self.idle, *self.busy):
            connection.writer.transport.abort()
        self.idle.clear()


def _forwarded(request: Request) -> Forwarded:
    return Forwarded(
        request.method, request.path, request.query, request.headers, request.body, request.address
    )


class Peers:
    def __init__(self, tls: Tls, keys: Callable[[], KeyRing], disconnects: Disconnects) -> None:
        self._tls, self._keys, self._disconnects = frames.tls_context(tls, server=False), keys, disconnects
        self._peers: dict[Peer, _Pool] = {}

    async def forward(self, owner: Peer, request: Request, response: Response) -> bool:
        """Relay the owner's response. False if it did not take the request, which then had no effect."""
        peer = self._peers.get(owner) or self._peers.setdefault(owner, _Pool())
        connection = await self._connection(owner, peer)
        if connection is None:
            return False
        reader, writer = connection
        peer.busy[connection] = request
        if not peer.watched:
            peer.watched = True
            spawn(self._watch(owner, peer))
        self._disconnects.watch(response, writer.transport.abort)
        reusable = False
        try:
            writer.write(frame(_forwarded(request)))
            part = frames.read_part(await next_frame(reader, hold=request.hold))
            peer.heard = time.monotonic()
            if part.status == DECLINED:
                return False
            response.streaming = part.more
            await response.send(
                {"type": "http.response.start", "status": part.status, "headers": part.headers}
            )
            while part.more:
                await response.send({"type": "http.response.body", "body": part.body, "more_body": True})
                part = frames.read_part(await next_frame(reader, hold=request.hold))
            response.done = reusable = True
            await response.send({"type": "http.response.body", "body": part.body})
            return True
        except BROKEN:
            raise PeerLost from None
        finally:
            self._disconnects.forget(response)
            del peer.busy[connection]
            self._rest(peer, connection, reusable)

    async def find(self, session_id: str, workers: Sequence[Peer]) -> Peer | None:
        parts = await asyncio.gather(
            *(self.ask(owner, Find(session_id), GREETING_SECONDS) for owner in workers)
        )
        return next(
            (one for one, part in zip(workers, parts, strict=True) if part and part.status == 200), None
        )

    async def tell(self, owner: Peer, request: Request) -> None:
        """Pass on a notification, whatever comes of it."""
        await self.ask(owner, _forwarded(request), GREETING_SECONDS)

    async def borrow(self, owner: Peer, limit: str, key: str, wanted: float, kept: float) -> float:
        """The tokens of a rate limit that another worker lends."""
        peer = self._peers.setdefault(owner, _Pool())
        if time.monotonic() < peer.lends_after:
            return 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BORROW_SECONDS):
                if part := await self.ask(owner, Borrow(limit, key, wanted, kept), GREETING_SECONDS):
                    peer.heard = time.monotonic()
                    return float(part.body)
        peer.lends_after = time.monotonic() + NO_LOANS_SECONDS
        return 0

    async def ask(
        self, owner: Peer, message: Find | Forwarded | ReadHeld | Borrow, seconds: float
    ) -> Part | None:
        """The answer to a message that has a single one, or None if the worker gives none in time."""
        peer = self._peers.setdefault(owner, _Pool())
        if (connection := await self._connection(owner, peer)) is None:
            return None
        part = Part(DECLINED)
        try:
            async with asyncio.timeout(seconds):
                connection.writer.write(frame(message))
                part = frames.read_part(await next_frame(connection.reader))
        except BROKEN:
            pass
        finally:
            self._rest(peer, connection, part.status != DECLINED)
        return None if part.status == DECLINED else part

    def cut_streams(self) -> None:
        """End what it relays that would not end by itself. Those clients reconnect."""
        for peer in self._peers.values():
            for connection, request in peer.busy.items():
                if (
                    request.method == "GET"
                    or request.headers.get(b"mcp-method", b"").decode("latin-1") in ENDLESS
                ):
                    connection.writer.transport.abort()

    def forget_idle(self) -> None:
        """Forget the workers that nothing has been sent to lately."""
        for owner, peer in list(self._peers.items()):
            if not peer.busy and time.monotonic() - max(peer.heard, peer.down_until) > IDLE_SECONDS:
                self._peers.pop(owner).drop()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.drop()

    async def _connection(self, owner: Peer, peer: _Pool) -> _Connection | None:
        while peer.idle:
            connection = peer.idle.pop()
            if not (connection.reader.at_eof() or connection.writer.is_closing()):
                return connection
            connection.writer.close()
        return None if time.monotonic() < peer.down_until else await self._greet(owner, peer)

    async def _greet(self, owner: Peer, peer: _Pool) -> _Connection | None:
        writer = None
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                reader, writer = await asyncio.open_connection(*Address.parse(owner.address), ssl=self._tls)
                greeting = self._keys().seal(b"", frames.greeting_purpose(owner.id))
                writer.write(len(greeting).to_bytes(4) + greeting)
                if frames.read_part(await next_frame(reader, frames.MAX_GREETING_BYTES)).status == DECLINED:
                    raise ConnectionRefusedError
        except BaseException as error:
            if writer:
                writer.transport.abort()
            if not isinstance(error, BROKEN):
                raise
            peer.down_until = time.monotonic() + DOWN_SECONDS
            return None
        peer.heard = time.monotonic()
        return _Connection(reader, writer)

    @staticmethod
    def _rest(peer: _Pool, connection: _Connection, reusable: bool) -> None:
        if reusable and len(peer.idle) < MAX_IDLE_CONNECTIONS:
            peer.idle.append(connection)
        else:
            connection.writer.transport.abort()

    async def _watch(self, owner: Peer, peer: _Pool) -> None:
        try:
            while peer.busy:
                await asyncio.sleep(CHECK_SECONDS)
                if peer.busy and time.monotonic() - peer.heard >= CHECK_SECONDS:
                    heard = peer.heard
                    if connection := await self._greet(owner, peer):
                        connection.writer.close()
                    elif peer.heard == heard:
                        peer.drop()
        finally:
            peer.watched = False
