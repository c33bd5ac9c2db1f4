"""Finds the owner of a session, or becomes it."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Mapping
from weakref import WeakValueDictionary

import msgspec

from dataplane.http.asgi import HttpError, Request, unavailable
from dataplane.peers import Elsewhere, Peer
from dataplane.peers.client import Peers
from dataplane.protocol.exchange import ClientProfile
from dataplane.routing.view import View
from dataplane.sessions.records import Conflict, RecordRefused, StoreDown
from dataplane.sessions.session import Session
from dataplane.sessions.table import SessionTable
from dataplane.sessions.ticket import Ticket, open_ticket, seal_ticket
from toolway.caching import remember
from toolway.cluster.limits import IDLE_SECONDS
from toolway.cluster.subscriber import Subscriber
from toolway.identity import Caller
from toolway.secrets.sealing import BadSeal
from toolway.v1.sessions_pb2 import SessionRecord

# Bounds the opened session ids that are kept. One that was dropped is opened again, in a few µs.
MAX_TICKETS = 20_000


def session_gone() -> HttpError:
    return HttpError(404, "The session is unknown or has ended. Send `initialize` to start another.")


def pool_of(labels: Mapping[str, str]) -> str:
    return _digest(dict(labels))[:8] if labels else ""


def _digest(value: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(value, order="sorted"), digest_size=16).hexdigest()


class Directory:
    def __init__(self, table: SessionTable, peers: Peers, subscriber: Subscriber) -> None:
        self.table, self._peers, self._subscriber = table, peers, subscriber
        self._me, self._pool = table.me, subscriber.member.edge or pool_of(subscriber.member.labels)
        self._tickets: dict[bytes, Ticket] = {}
        self._searches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Set at the end of a drain: other workers must then claim the sessions that they ask it for.
        self.leaving = False

    def open(self, view: View, client: ClientProfile, *, connection: bool = False) -> tuple[Session, str]:
        """A new legacy session, and its id for the client."""
        session = self.table.add(secrets.token_urlsafe(12), view.caller, client)
        session.connection = connection
        subject, endpoint, now = view.caller.subject, view.endpoint.name, int(time.time())
        ticket = Ticket(session.id, subject, endpoint, client, self._me, self._pool, now, connection)
        return session, seal_ticket(view.config.keys, ticket)

    def ticket(self, token: bytes, view: View) -> Ticket:
        ticket = self._tickets.get(token)
        if ticket is None:
            try:
                ticket = remember(self._tickets, token, open_ticket(view.config.keys, token), MAX_TICKETS)
            except BadSeal:
                raise session_gone() from None
        if ticket.subject != view.caller.subject or ticket.endpoint != view.endpoint.name:
            raise session_gone()
        return ticket

    async def legacy(self, ticket: Ticket, caller: Caller, request: Request) -> Session:
        if self.leaving and request.forwarded and not ticket.connection:
            raise Elsewhere(self._me)
        session = self.table.sessions.get(ticket.id)
        if session is None:
            session = await self._locate(ticket.id, ticket, caller, ticket.client, request)
        if session.closed:
            raise session_gone()
        session.used, session.caller = time.monotonic(), caller
        return session

    async def implicit(self, caller: Caller, client: ClientProfile, request: Request) -> Session:
        """The session that holds a modern caller's state in legacy backends."""
        if self.leaving and request.forwarded:
            raise Elsewhere(self._me)
        session_id = self.implicit_id(caller, client)
        session = self.table.sessions.get(session_id)
        if session is None:
            session = await self._locate(session_id, None, caller, client, request)
        session.used, session.caller = time.monotonic(), caller
        return session

    def implicit_id(self, caller: Caller, client: ClientProfile) -> str:
        return _digest([caller.subject, client.capabilities, self._pool])

    def worker(self, worker_id: str) -> Peer | None:
        return next((owner for owner in self._workers() if owner.id == worker_id), None)

    def others(self) -> list[Peer]:
        return [owner for owner in self._workers() if owner != self._me]

    def _workers(self) -> list[Peer]:
        """The workers that this one shares sessions with, itself included."""
        labels = self._subscriber.member.labels
        members = [m for m in self._subscriber.members if m.role == "worker" and m.labels == labels]
        return list({self._me, *(Peer(member.id, member.address) for member in members)})

    async def _locate(
        self, session_id: str, ticket: Ticket | None, caller: Caller, client: ClientProfile, request: Request
    ) -> Session:
        known = self.table.routes.get(session_id) or (ticket and ticket.first_owner)
        if known and not request.forwarded:
            self._defer_to(known, request)
        if ticket and ticket.connection:
            raise session_gone()
        if ticket and ticket.pool != self._pool:
            raise unavailable("The session belongs to workers with other labels")
        async with self._searches.setdefault(session_id, asyncio.Lock()):
            while (session := self.table.sessions.get(session_id)) is None:
                try:
                    record = await self._take(session_id, ticket, caller, request)
                except Conflict:
                    continue
                except StoreDown:
                    record = None
                    await self._take_without_store(session_id, bool(known), request)
                self.table.add(session_id, caller, client, record)
        return session

    def _defer_to(self, owner: Peer, request: Request) -> None:
        """Raises `Elsewhere`, unless the owner is this worker or has failed this request already."""
        if owner != self._me and owner.id not in request.avoid:
            raise Elsewhere(owner)

    async def _take(
        self, session_id: str, ticket: Ticket | None, caller: Caller, request: Request
    ) -> SessionRecord | None:
        """Claim a session that has no other owner within reach."""
        record = await self.table.records.get(session_id)
        if record:
            if record.closed:
                raise session_gone()
            owner = Peer(record.owner, record.owner_address)
            if owner != self._me:
                self.table.route(session_id, owner)
            self._defer_to(owner, request)
        elif ticket:
            self._defer_to(ticket.first_owner, request)
            if time.time() - ticket.created > IDLE_SECONDS:
                raise session_gone()
        else:
            self._start_at_home(session_id, request)
            return None
        claim = record or SessionRecord(id=session_id, subject=caller.subject)
        claim.owner, claim.owner_address = self._me
        claim.epoch += 1
        try:
            return await self.table.records.put(claim)
        except RecordRefused as refusal:
            raise unavailable(f"The session cannot be taken over: {str(refusal).rstrip('.')}") from None

    async def _take_without_store(self, session_id: str, existed: bool, request: Request) -> None:
        others = [owner for owner in self.others() if owner.id not in request.avoid]
        if owner := await self._peers.find(session_id, others):
            self.table.route(session_id, owner)
            raise Elsewhere(owner)
        if existed:
            raise unavailable("The session's worker is gone and the store cannot be reached")
        self._start_at_home(session_id, request)

    def _start_at_home(self, session_id: str, request: Request) -> None:
        """Every worker picks the same one for a new implicit session, so two never start it at once."""
        if not request.forwarded:
            candidates = [owner for owner in self._workers() if owner.id not in request.avoid]
            home = max(candidates, key=lambda owner: _digest([owner.id, session_id]))
            if home != self._me:
                self.table.route(session_id, home)
                raise Elsewhere(home)
