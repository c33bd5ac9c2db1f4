"""What a worker keeps between requests, and how it follows the control plane."""

import asyncio
import functools
import time
from collections.abc import Iterable

from dataplane.backends.mount import Upstream
from dataplane.background import spawn
from dataplane.builtins.retrieval import RetrievalClient
from dataplane.calls.call import Call
from dataplane.credentials import Credentials
from dataplane.errors import INVALID_REQUEST, RpcError
from dataplane.http.bodies import BodyBudget
from dataplane.http.disconnects import Disconnects
from dataplane.peers.client import Peers
from dataplane.questions.legacy import LegacyQuestions
from dataplane.questions.modern import ModernQuestions
from dataplane.routing.config import Config, build_config
from dataplane.routing.rate_limits import Shard
from dataplane.routing.view import View
from dataplane.sessions.directory import Directory, unavailable
from dataplane.sessions.feed import Feed
from dataplane.sessions.records import Records
from dataplane.sessions.table import SessionTable
from dataplane.sessions.ticket import Owner
from toolway.audit import Audit
from toolway.catalog import Listing
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.subscriber import Subscriber
from toolway.cooperative import paced
from toolway.identity import ANONYMOUS, IssuerUnavailable, Unauthenticated
from toolway.options import WorkerOptions
from toolway.v1.backend_pb2 import Backend
from toolway.v1.sessions_pb2 import SessionMoved
from toolway.v1.status_pb2 import Member, Report

# How often streams get a keep-alive. Balancers commonly cut a connection after 60 s of silence.
TEND_SECONDS = 15
# How often open streams and calls are checked for a token that has expired.
EXPIRY_SECONDS = 1
# An open stream takes about 20 KB. Past this another gets 503.
MAX_STREAMS = 50_000
REVOKED = RpcError(INVALID_REQUEST, "The caller's access was revoked during the call, which may have run")


class Gateway:
    def __init__(self, options: WorkerOptions, member: Member, base_url: str) -> None:
        me = Owner(member.id, member.address)
        self.options, self.base_url = options, base_url
        self.subscriber = Subscriber(member, options, self)
        self.credentials = Credentials(self.subscriber, options)
        self.credentials.on_disconnect = self.forget_user
        self.audit = Audit(options.audit_log)
        self.retrieval = RetrievalClient(self.subscriber, options.tls)
        self.bodies = BodyBudget()
        self.disconnects = Disconnects()
        self.questions = LegacyQuestions(me.id)
        self.parking = ModernQuestions(me, self.questions.unanswered)
        self.table = SessionTable(me, Records(self.subscriber), self.questions)
        self.peers = Peers(options.tls, lambda: self.table.keys, self.disconnects)
        self.directory = Directory(self.table, self.peers, self.subscriber)
        # None until the control plane has sent the first.
        self.config: Config | None = None
        self.calls: set[Call] = set()
        # Those with an open stream.
        self.feeds: set[Feed] = set()
        self.draining = False
        self._review_due = asyncio.Event()

    async def apply(self, snapshot: Snapshot) -> None:
        old = self.config
        self.credentials.apply(snapshot)
        new = self.config = await build_config(snapshot, old, self.base_url, self._shard, self._connect)
        self.table.keys = new.keys
        for name, mount in old.mounts.items() if old else ():
            if name not in new.mounts or new.mounts[name].upstream is not mount.upstream:
                spawn(self._retire(mount.upstream, replaced=name in new.mounts))
        self._review_due.set()

    def _connect(self, backend: Backend, urls: list[str]) -> Upstream:
        on_stale = functools.partial(self.subscriber.stale, backend.name)
        return Upstream(backend, urls, self.credentials.source(backend), on_stale)

    async def _retire(self, upstream: Upstream, *, replaced: bool) -> None:
        """Calls that began under the old config finish under it."""
        upstream.retire()
        while any(
            call.mount.upstream is upstream if call.mount else call.view.config is not self.config
            for call in self.calls
        ):
            await asyncio.sleep(0.2)
        await upstream.close(keep_state=replaced)

    async def discover(self, backend: Backend) -> Listing:
        assert self.config
        return await self.config.mounts[backend.name].upstream.mcp.discover()

    def session_moved(self, moved: SessionMoved) -> None:
        self.table.moved(moved.id, Owner(moved.owner, moved.owner_address), moved.epoch)

    def report(self) -> Report:
        mounts = self.config.mounts.values() if self.config else ()
        backends = [mount.upstream.report() for mount in mounts]
        return Report(draining=self.draining, sessions=len(self.table.sessions), backends=backends)

    def workers(self) -> int:
        return self._shard()[1]

    def _shard(self) -> Shard:
        me = self.table.me.id
        ids = sorted({me, *(member.id for member in self.subscriber.members if member.role == "worker")})
        return ids.index(me), len(ids)

    def forget_user(self, backend: str, subject: str) -> None:
        """A user's credential for a backend has changed, so what was opened under the old one ends."""
        if self.config and (mount := self.config.mounts.get(backend)):
            mount.personal.pop(subject, None)
        for session in self.table.sessions_of(subject):
            if handle := session.handles.pop(backend, None):
                spawn(handle.end())
                spawn(session.bound(backend, None))

    def check_room_for_stream(self) -> None:
        if len(self.feeds) >= MAX_STREAMS:
            raise unavailable("This worker holds too many streams")

    def review_soon(self) -> None:
        self._review_due.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (self.subscriber.run(), self.credentials.run(), self._reviews(), self._tending()):
                tasks.create_task(work)

    async def _reviews(self) -> None:
        """Hold open streams and running calls to the current config."""
        while True:
            try:
                await asyncio.wait_for(self._review_due.wait(), EXPIRY_SECONDS)
                self._review_due.clear()
                await self._review(self._open_work())
            except TimeoutError:
                now = time.time()
                await self._review([one for one in self._open_work() if one.view.caller.expires < now])

    def _open_work(self) -> list[Call | Feed]:
        return [*self.calls, *self.feeds]

    async def _review(self, open_work: Iterable[Call | Feed]) -> None:
        async for work in paced(open_work):
            if not (work in self.calls or work in self.feeds):
                continue
            view = await self._renewed(work.view)
            if isinstance(work, Call):
                # A token need only be valid when its call begins, but the policy must hold throughout.
                if view is None and work.caller.expires <= time.time():
                    view = self._outlasting(work.view)
                if view is None or (work.permit and not work.permit(view.rights).allowed):
                    work.stop(REVOKED)
            elif work.stream and view and view.exists():
                work.look(view)
            elif work.stream:
                work.stream.end()

    async def _renewed(self, view: View) -> View | None:
        assert self.config
        if view.caller.token is None and view.caller is not ANONYMOUS:
            # An admin's trial call, which has no token to check again.
            return View(self.config, view.caller, view.endpoint)
        try:
            caller = await self.config.authenticator.authenticate(view.caller.token)
        except IssuerUnavailable:
            caller = view.caller
        except Unauthenticated:
            return None
        return View(self.config, caller, view.endpoint)

    def _outlasting(self, view: View) -> View | None:
        assert self.config
        caller = self.config.authenticator.after_expiry(view.caller)
        return View(self.config, caller, view.endpoint) if caller else None

    async def _tending(self) -> None:
        while True:
            await asyncio.sleep(TEND_SECONDS)
            open_work: list[Call | Feed] = [*self.calls, *self.feeds]
            async for work in paced(open_work):
                work.keep_alive()
            self.peers.tend()
            await self.table.tend()
            await self.retrieval.tend()

    async def close(self) -> None:
        """Backend sessions that another worker can carry on are left open."""
        mounts = self.config.mounts.values() if self.config else ()
        await asyncio.gather(*(mount.upstream.close(keep_state=True) for mount in mounts))
        self.peers.close()
        await self.retrieval.close()
        self.audit.close()
