"""The sessions that this worker owns, and the upkeep of their records."""

import asyncio
import contextlib
import logging
import random
import time
from itertools import islice

import msgspec

from dataplane.background import spawn
from dataplane.errors import Overloaded
from dataplane.peers import Peer
from dataplane.protocol.exchange import ClientProfile
from dataplane.sessions.records import Conflict, RecordRefused, Records, StoreDown
from dataplane.sessions.session import AskClient, Session, SessionState
from toolway.caching import remember
from toolway.cluster.limits import IDLE_SECONDS, MAX_SESSIONS_PER_CALLER
from toolway.identity import Caller
from toolway.secrets.sealing import KeyRing
from toolway.v1.sessions_pb2 import SessionRecord

log = logging.getLogger(__name__)

# A session with no state gets a record at this age, so that a missing record later means that it expired.
RECORD_AFTER_SECONDS = 3600
# At a caller's bound, a session that was unused for this long may leave memory.
QUIET_SECONDS = 60
# A call that changes a record waits this long for the write, which then goes on without it.
WRITE_WAIT_SECONDS = 0.2
# Bounds the remembered owners of other workers' sessions. One that was dropped is looked up again.
MAX_ROUTES = 200_000
_PURPOSE = b"session state "


class SessionTable:
    def __init__(self, me: Peer, records: Records, ask: AskClient) -> None:
        self.me, self.records, self.ask = me, records, ask
        self.sessions: dict[str, Session] = {}
        # The last known owners of sessions that are elsewhere.
        self.routes: dict[str, Peer] = {}
        self.keys = KeyRing(())
        self._by_caller: dict[str, dict[str, Session]] = {}
        self._unsaved: set[Session] = set()
        self._writers: dict[Session, asyncio.Task[None]] = {}
        self._renewed = time.monotonic()

    def add(
        self, session_id: str, caller: Caller, client: ClientProfile, record: SessionRecord | None = None
    ) -> Session:
        own = self._by_caller.get(caller.subject, {})
        if len(own) >= MAX_SESSIONS_PER_CALLER:
            self._make_room(own)
        state = SessionState()
        if record and record.state:
            state = msgspec.json.decode(self.keys.open(record.state, _purpose(session_id)), type=SessionState)
        session = self.sessions[session_id] = Session(session_id, caller, client, self, state)
        if record:
            session.epoch, session.revision = record.epoch, record.revision
        self._by_caller.setdefault(caller.subject, {})[session_id] = session
        self.routes.pop(session_id, None)
        return session

    def _make_room(self, own: dict[str, Session]) -> None:
        for session in list(islice(own.values(), 32)):
            if not session.busy and time.monotonic() - session.used > QUIET_SECONDS:
                return self.let_go(session)
            own[session.id] = own.pop(session.id)
        raise Overloaded(f"The caller has {MAX_SESSIONS_PER_CALLER} sessions in use", QUIET_SECONDS)

    def sessions_of(self, subject: str) -> list[Session]:
        return list(self._by_caller.get(subject, {}).values())

    def route(self, session_id: str, owner: Peer) -> None:
        """Another worker owns this session."""
        if session := self.sessions.get(session_id):
            self._unsaved.discard(session)
            self.let_go(session)
        remember(self.routes, session_id, owner, MAX_ROUTES)

    def let_go(self, session: Session) -> None:
        """Stop owning a session, and leave its state for the next owner."""
        self._remove(session)
        spawn(session.end(keep_state=True))

    async def close(self, session: Session, *, recorded: bool = True) -> None:
        """End a session for good. With `recorded` a record says so, lest its id bring it back."""
        session.closed = True
        ending = spawn(session.end(keep_state=False))
        if recorded:
            await self.save(session)
        else:
            self._remove(session)
        await asyncio.wait([ending], timeout=WRITE_WAIT_SECONDS)

    def _remove(self, session: Session) -> None:
        if self.sessions.get(session.id) is session:
            del self.sessions[session.id]
            own = self._by_caller[session.caller.subject]
            del own[session.id]
            if not own:
                del self._by_caller[session.caller.subject]

    async def save(self, session: Session) -> None:
        if session.connection:
            return
        self._unsaved.add(session)
        if session not in self._writers:
            self._writers[session] = spawn(self._write(session))
        if self.records.reachable:
            await asyncio.wait([self._writers[session]], timeout=WRITE_WAIT_SECONDS)

    async def _write(self, session: Session) -> None:
        try:
            while session in self._unsaved:
                self._unsaved.remove(session)
                try:
                    await self._put(session)
                except StoreDown:
                    self._unsaved.add(session)
                    await asyncio.sleep(random.uniform(0.2, 0.5))
                except RecordRefused as refusal:
                    log.warning(
                        "A session of %s cannot outlive this worker: %s", session.caller.subject, refusal
                    )
            if session.closed:
                self._remove(session)
        finally:
            del self._writers[session]

    async def _put(self, session: Session) -> None:
        state = (
            b""
            if session.closed
            else self.keys.seal(msgspec.json.encode(session.state), _purpose(session.id))
        )
        record = SessionRecord(
            id=session.id,
            revision=session.revision,
            subject=session.caller.subject,
            owner=self.me.id,
            owner_address=self.me.address,
            epoch=session.epoch,
            closed=session.closed,
            state=state,
        )
        try:
            session.revision = (await self.records.put(record)).revision
        except Conflict:
            stored = await self.records.get(session.id)
            # The store wins, unless it was restored from before this worker claimed the session.
            if stored and stored.owner != self.me.id and stored.epoch >= session.epoch:
                return self.route(session.id, Peer(stored.owner, stored.owner_address))
            session.revision = stored.revision if stored else 0
            self._unsaved.add(session)

    async def flush(self, seconds: float) -> None:
        if self._writers and self.records.reachable:
            await asyncio.wait(self._writers.values(), timeout=seconds)

    async def upkeep(self) -> None:
        """End the sessions that have idled out, and keep the records of the others alive."""
        now, used = time.monotonic(), []
        for session in list(self.sessions.values()):
            if session.busy:
                session.used = now
            if now - session.used > IDLE_SECONDS:
                spawn(self.close(session, recorded=False))
            elif not session.revision and now - session.opened > RECORD_AFTER_SECONDS:
                spawn(self.save(session))
            elif session.used >= self._renewed:
                used.append(session.id)
        with contextlib.suppress(StoreDown):
            for moved in await self.records.renew(used) if used else ():
                self.moved(moved.id, Peer(moved.owner, moved.owner_address), moved.epoch)
            self._renewed = now

    def moved(self, session_id: str, owner: Peer, epoch: int) -> None:
        session = self.sessions.get(session_id)
        if owner != self.me and (session is None or epoch > session.epoch):
            self.route(session_id, owner)


def _purpose(session_id: str) -> bytes:
    return _PURPOSE + session_id.encode()
