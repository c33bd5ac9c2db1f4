"""A central worker's end of the relay: the links that edge workers have opened to it."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from dataplane.backends.mcp.connections.base import MAX_OPEN_QUESTIONS
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.edge import greeting
from dataplane.edge.link import Link
from dataplane.edge.messages import (
    AccountChanged,
    Answer,
    Bound,
    Dropped,
    GiveWay,
    Leaving,
    News,
    Notice,
    Question,
    Request,
    Standing,
    params_of,
)
from dataplane.errors import INTERNAL_ERROR, BackendError, RpcError
from dataplane.peers.frames import BROKEN, start_server
from dataplane.protocol.exchange import Binding, Listener
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.notifications import CANCELLED, LOG, PROGRESS
from dataplane.routing.state import ServingState
from toolway.cluster.limits import MAX_WORKERS_PER_TOKEN
from toolway.cluster.members import Placement
from toolway.options import Tls
from toolway.secrets.sealing import BadSeal, KeyRing
from toolway.secrets.worker_tokens import edge_keys, id_prefix
from toolway.v1.backend_pb2 import Backend
from toolway.v1.config_pb2 import Membership
from toolway.v1.status_pb2 import Member

log = logging.getLogger(__name__)

# Protects memory from an edge worker that asks without cause. Each call or session may have a few open.
REQUESTS_PER_USE = 8
# The longest that a site which cannot reach a new worker keeps that worker from being ready.
SETTLE_SECONDS = 5
# A client's session has one record of bounded size, in which its other backends need room too.
MAX_BINDING_BYTES = 16 << 10
# These name a request by the client's own id or token, which may be that of a call to any backend.
_ABOUT_A_REQUEST = (CANCELLED, PROGRESS)


class RelayedSession(Protocol):
    """A backend session, as the links that carry it need to know it."""

    listener: Listener

    def stands(self, link: "SiteLink", standing: Standing) -> None: ...

    async def bound(self, link: "SiteLink", binding: Binding | None) -> None: ...

    def left(self, link: "SiteLink", *, keep_state: bool) -> None:
        """The edge worker at the end of this link no longer holds the session."""


class SiteLink(Link):
    """The edge worker can speak only of the calls and sessions that were sent down this very link."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        worker: str,
        placement: Placement,
        on_account: Callable[[Placement, AccountChanged], None],
    ) -> None:
        super().__init__(reader, writer)
        self._on_account = on_account
        self.worker, self.placement, self.is_leaving = worker, placement, False
        self.calls: dict[int, PendingRequest] = {}
        self.sessions: dict[int, RelayedSession] = {}

    def answer(self, request: Request) -> Coroutine[Any, Any, Answer]:
        if len(self.running) > MAX_OPEN_QUESTIONS + REQUESTS_PER_USE * (len(self.calls) + len(self.sessions)):
            raise ConnectionError("the edge worker asks too much")
        if isinstance(request, Question):
            return self._ask(request, self.calls.get(request.order), self.sessions.get(request.session))
        if isinstance(request, Bound):
            return self._bind(request)
        if isinstance(request, Leaving):
            self.is_leaving = True
            return self._see_off()
        raise ConnectionError("an edge worker gives no orders")

    async def _ask(
        self, question: Question, call: PendingRequest | None, session: RelayedSession | None
    ) -> Answer:
        if call and call.relay:
            await asyncio.wait([call.relay])
        asked = call.exchange if call else session.listener if session else None
        if asked is None:
            raise RpcError(INTERNAL_ERROR, "The call ended before its caller was asked")
        answer = await asked.ask(question.method, params_of(question.params))
        return Answer(answer if isinstance(answer, bytes) else encode(answer))

    async def _bind(self, bound: Bound) -> Answer:
        if len(encode(bound.binding)) > MAX_BINDING_BYTES:
            raise BackendError("The backend's session has too long an id", sent=False)
        if session := self.sessions.get(bound.session):
            session.stands(self, bound.standing)
            await session.bound(self, bound.binding)
        return Answer()

    async def _see_off(self) -> Answer:
        while open_orders := [reply for reply in self.waiting.values() if not reply.done()]:
            await asyncio.wait(open_orders)
        return Answer()

    def hear(self, news: News) -> None:
        match news:
            case Notice() if call := self.calls.get(news.order):
                if news.method in (PROGRESS, LOG):
                    call.tell(news.method, params_of(news.params))
            case Notice() if session := self.sessions.get(news.session):
                session.stands(self, news.standing or Standing())
                # One backend's malformed notification must not end the link that all the others use.
                with contextlib.suppress(RpcError):
                    if news.method not in _ABOUT_A_REQUEST:
                        session.listener.notify(news.method, params_of(news.params))
            case AccountChanged():
                self._on_account(self.placement, news)
            case GiveWay() if call := self.calls.get(news.order):
                call.exchange.give_way()
            case Dropped() if session := self.sessions.pop(news.session, None):
                session.left(self, keep_state=news.keep_state)

    def close(self) -> None:
        super().close()
        while self.sessions:
            self.sessions.popitem()[1].left(self, keep_state=True)


class Sites:
    def __init__(self, me: Member, state: ServingState) -> None:
        self._me, self._state = me, state
        self.on_account: Callable[[AccountChanged], None] = lambda change: None
        # By edge worker. Replaced, never changed in place.
        self.links: dict[str, SiteLink] = {}
        # The labels of each worker token that stands, by its id.
        self._labels: dict[str, frozenset[tuple[str, str]]] = {}
        # The tokens that connected workers hold.
        self._in_use: list[str] = []
        self._first_asked: float | None = None
        self._server: asyncio.Server | None = None

    async def start(self, listener: socket.socket, tls: Tls) -> None:
        self._server = await start_server(self._serve, listener, tls, greeting.GREETING_SECONDS)

    def relays(self, backend: Backend) -> bool:
        return Placement.of(self._me).relays(backend)

    def follow(self, membership: Membership) -> None:
        """The links of a revoked token end here."""
        self._labels = {token.id: frozenset(token.labels.items()) for token in membership.worker_tokens}
        self._in_use = [token.id for token in membership.worker_tokens if token.workers]
        for link in self.links.values():
            if link.placement.edge not in self._labels:
                link.close()

    def is_settled(self) -> bool:
        """False while a new worker still expects links, and would call their sites offline."""
        if self._first_asked is None:
            self._first_asked = time.monotonic()
        if self._state.config is None or time.monotonic() - self._first_asked > SETTLE_SECONDS:
            return True
        relayed = [
            backend for backend in self._state.config.snapshot.backends.values() if self.relays(backend)
        ]
        unlinked = set(self._in_use) - {link.placement.edge for link in self.links.values()}
        expected = [Placement(self._labels[edge], allow_commands=True, edge=edge) for edge in unlinked]
        if any(placement.serves(backend) for placement in expected for backend in relayed):
            return False
        self._first_asked = -math.inf
        return True

    def close(self) -> None:
        if self._server:
            self._server.close()
        for link in self.links.values():
            link.close()

    def _account_changed(self, placement: Placement, change: AccountChanged) -> None:
        backend = self._state.config and self._state.config.snapshot.backends.get(change.backend)
        if backend and self.relays(backend) and placement.serves(backend):
            self.on_account(change)

    def _keys_of(self, edge: str) -> KeyRing:
        if self._state.config is None or edge not in self._labels:
            raise ConnectionRefusedError
        return KeyRing(edge_keys(self._state.config.snapshot.sealing_keys, edge))

    def _has_room_for(self, hello: greeting.Hello) -> bool:
        own = {worker for worker, link in self.links.items() if link.placement.edge == hello.edge}
        return (
            hello.worker.startswith(id_prefix(hello.edge))
            and len(own - {hello.worker}) < MAX_WORKERS_PER_TOKEN
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(greeting.GREETING_SECONDS):
                hello = await greeting.welcome(reader, writer, self._me.id, self._keys_of)
            if hello.edge in self._labels and self._has_room_for(hello):
                placement = Placement(self._labels[hello.edge], hello.allow_commands, hello.edge)
                await self._keep(SiteLink(reader, writer, hello.worker, placement, self._account_changed))
        except (*BROKEN, BadSeal):
            pass
        finally:
            writer.transport.abort()

    async def _keep(self, link: SiteLink) -> None:
        if former := self.links.get(link.worker):
            former.close()
        self.links = self.links | {link.worker: link}
        log.info("The edge worker %r has opened a link", link.worker)
        try:
            await link.run()
        finally:
            self.links = {worker: other for worker, other in self.links.items() if other is not link}
            log.info("The link of the edge worker %r has ended", link.worker)
