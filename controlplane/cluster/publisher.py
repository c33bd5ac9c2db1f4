"""The Config service: one stream for each member that is connected to this control plane.

A member has one delta in flight. Whatever changes until it answers goes into the next, so a slow or frozen
member costs nothing and catches up in one step.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import anyio
import grpc

from controlplane.cluster.deltas import Entitlement, encode_delta, encode_membership
from controlplane.cluster.edge import claims
from controlplane.errors import Denied, Exhausted
from controlplane.signals import Signal
from controlplane.state.repository import Repository
from controlplane.state.secret_fields import copy_of
from controlplane.state.version import State
from controlplane.store.write_budget import RECORDS, WriteBudget
from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.limits import MAX_WORKERS_PER_TOKEN
from toolway.cluster.timings import TIMINGS, Timings
from toolway.errors import UserError
from toolway.v1.config_pb2 import Discover, Discovered, FromMember, Hello, Membership, Part, ToMember
from toolway.v1.status_pb2 import Member, MemberStatus, Report
from toolway.v1.worker_tokens_pb2 import WorkerToken

# Encoded deltas are shared among members. A full one may be as large as all catalogs together.
DELTAS_CACHED = 8
# Pushes that wait for one member. A worker learns of a dropped one when it next renews its sessions.
MAX_QUEUED_PUSHES = 20_000
# Members report every two seconds. One that is silent for this many beats is dropped.
SILENT_BEATS = 12
# After this many, status names it as a problem.
SUSPECT_BEATS = 8
# It stays named for this long, unless it comes back or another member takes its place.
MISSED_SECONDS = 900
# A member hears something within its three seconds of patience on any link faster than 200 kbit/s.
PART_BYTES = 64 * 1024


class MemberStream:
    """One member's stream."""

    def __init__(self, hello: Hello) -> None:
        self.member = hello.member
        self.audience = Entitlement.of(hello.member)
        self.status = MemberStatus(member=hello.member)
        self.held = frozenset(hello.catalogs)
        # The last state that it was sent, and the last that it answered.
        self.sent: State | None = None
        self.answered: State | None = None
        self.wake = asyncio.Event()
        self.pushes: deque[bytes] = deque(maxlen=MAX_QUEUED_PUSHES)
        self.discoveries: dict[str, asyncio.Future[Discovered]] = {}
        self.silent_beats = 0
        self.scope = anyio.CancelScope()

    def push(self, message: ToMember) -> None:
        self.pushes.append(message.SerializeToString())
        self.wake.set()


class Publisher:
    def __init__(self, config: Repository, held: bool = False, timings: Timings = TIMINGS) -> None:
        self._timings = timings
        # Members get no config until this is set. Under `up`, the store first holds the last run's config.
        self.released = asyncio.Event()
        if not held:
            self.released.set()
        self.links: dict[str, MemberStream] = {}
        # The members that stopped reporting without leaving, by id, each with the time when it is forgotten.
        self.silent: dict[str, tuple[Member, float]] = {}
        # Fire when a member comes or goes, and when it answers or reports.
        self.roster_changed = Signal()
        self.heard = Signal()
        self.on_stale: Callable[[str, MemberStream], None] = lambda backend, link: None
        self.on_join: Callable[[MemberStream], None] = lambda link: None
        self._config = config
        self._membership: Membership | None = None
        # Encoded, by the worker token of those who are told.
        self._memberships: dict[str, bytes] = {}
        self._deltas: dict[Hashable, list[bytes]] = {}
        self._ids = itertools.count()
        self._joins = WriteBudget(RECORDS)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._beat)
            while True:
                await self._config.changed.next().wait()
                self._deltas.clear()
                for link in self.links.values():
                    link.wake.set()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._timings.beat)
            now = time.monotonic()
            self.forget_silent([id for id, (_, until) in self.silent.items() if until < now])
            for link in self.links.values():
                link.silent_beats += 1
                if link.silent_beats == SUSPECT_BEATS and self._may_list_as_silent(link.member):
                    self.silent[link.member.id] = link.member, now + MISSED_SECONDS
                    self.roster_changed.fire()
                if link.silent_beats > SILENT_BEATS:
                    link.scope.cancel()
                elif not link.pushes:
                    link.push(ToMember())

    def _may_list_as_silent(self, member: Member) -> bool:
        """The list is part of the roster in the store, which the holders of a worker token must not swell."""
        alike = sum(other.edge == member.edge for other, _ in self.silent.values())
        return not member.edge or alike < MAX_WORKERS_PER_TOKEN

    def forget_silent(self, ids: list[str]) -> None:
        for id in ids:
            if self.silent.pop(id, None):
                self.roster_changed.fire()

    def announce(self, membership: Membership) -> None:
        if membership != self._membership:
            self._membership, self._memberships = membership, {}
            for link in self.links.values():
                link.wake.set()

    async def discover(self, link: MemberStream, backend: str) -> Discovered | None:
        """None if the worker leaves first."""
        request = Discover(id=str(next(self._ids)), backend=backend)
        answer = link.discoveries[request.id] = asyncio.get_running_loop().create_future()
        try:
            if self.links.get(link.member.id) is link:
                link.push(ToMember(discover=request))
                await asyncio.wait([answer])
            return answer.result() if answer.done() and not answer.cancelled() else None
        finally:
            del link.discoveries[request.id]

    async def subscribe(
        self, role: str, context: grpc.aio.ServicerContext[Any, Any], edge: WorkerToken | None = None
    ) -> None:
        first = await context.read()
        if not isinstance(first, FromMember) or not first.hello.member.id:
            raise UserError("A stream starts with a Hello that names its member.")
        if first.hello.member.role != role:
            raise Denied(f"This token admits only the role {role!r}.")
        while not self.released.is_set():
            await context.write(ToMember())
            with anyio.move_on_after(self._timings.beat):
                await self.released.wait()
        if edge:
            await self._admit_edge(first.hello, edge)
        else:
            first.hello.member.ClearField("edge")
            await self._config.outrun(ConfigVersion(first.hello.version))
        link = MemberStream(first.hello)
        if replaced := self.links.get(link.member.id):
            replaced.scope.cancel()
        self.links[link.member.id] = link
        self.on_join(link)
        self.roster_changed.fire()
        try:
            with link.scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._send, link, context.write)
                    while isinstance(message := await context.read(), FromMember):
                        self._receive(link, message)
                    link.scope.cancel()
        finally:
            if self.links.get(link.member.id) is link:
                del self.links[link.member.id]
            for answer in link.discoveries.values():
                answer.cancel()
            self.roster_changed.fire()
            self.heard.fire()

    async def _admit_edge(self, hello: Hello, token: WorkerToken) -> None:
        hello.member.CopyFrom(claims.member_of(hello.member, token))
        # Its word on the version is no proof that the store was restored, so that is only a reason to look.
        if self._config.state.version.is_behind(ConfigVersion(hello.version)) and hello.version:
            await self._config.latest()
        holders = {id for id, link in self.links.items() if link.member.edge == token.id}
        if len(holders - {hello.member.id}) >= MAX_WORKERS_PER_TOKEN:
            raise Exhausted(f"At most {MAX_WORKERS_PER_TOKEN} workers may share one worker token.")
        # Joining and leaving each write the whole roster, of which the token answers for its own part.
        listed = [link.member for link in self.links.values()] + [each for each, _ in self.silent.values()]
        own = sum(member.ByteSize() for member in listed if member.edge == token.id)
        self._joins.charge(claims.writer_of(token.id), 2 * (own + hello.member.ByteSize()))

    def _membership_for(self, link: MemberStream) -> bytes:
        edge = link.member.edge
        if self._membership is not None and edge not in self._memberships:
            self._memberships[edge] = encode_membership(self._membership, edge)
        return self._memberships.get(edge, b"")

    async def _send(self, link: MemberStream, write: Callable[[bytes], Awaitable[None]]) -> None:
        membership = b""
        while True:
            link.wake.clear()
            state = self._config.state
            try:
                if (latest := self._membership_for(link)) != membership:
                    membership = latest
                    await write(membership)
                elif link.sent is not state and link.sent is link.answered:
                    delta = self._delta(link, state)
                    link.sent = state
                    for part in delta:
                        await write(part)
                elif link.pushes:
                    await write(link.pushes.popleft())
                else:
                    await link.wake.wait()
            except (grpc.aio.BaseError, grpc.aio.InternalError):
                link.scope.cancel()
                return

    def _delta(self, link: MemberStream, state: State) -> list[bytes]:
        held = link.held if link.sent is None else frozenset()
        key = link.sent and link.sent.version, state.version, link.audience, held
        if key not in self._deltas:
            if len(self._deltas) >= DELTAS_CACHED:
                del self._deltas[next(iter(self._deltas))]
            self._deltas[key] = _in_parts(encode_delta(link.sent, state, link.audience, held))
        return self._deltas[key]

    def _receive(self, link: MemberStream, message: FromMember) -> None:
        link.silent_beats = 0
        self.forget_silent([link.member.id])
        match message.WhichOneof("kind"):
            case "ack":
                link.answered = link.sent
                longest = claims.MAX_TEXT_CHARACTERS if link.member.edge else None
                link.status.version = message.ack.version[:longest]
                link.status.rejection = message.ack.rejection[:longest]
                link.status.rejected_version = (
                    link.sent.version if link.sent and message.ack.rejection else ""
                )
                link.wake.set()
            case "report":
                # Writing into a message that lives on would keep every report in its memory.
                link.status = copy_of(link.status)
                link.status.report.CopyFrom(self._believed(link, message.report))
                link.status.report_time.FromNanoseconds(time.time_ns())
            case "discovered":
                answer = link.discoveries.get(message.discovered.id)
                if answer and not answer.done():
                    answer.set_result(message.discovered)
            case "stale_backend":
                self.on_stale(message.stale_backend, link)
        self.heard.fire()

    def _believed(self, link: MemberStream, report: Report) -> Report:
        if not link.member.edge:
            return report
        backends = self._config.state.backends.values()
        return claims.report_of(report, {each.name for each in backends if link.audience.serves(each)})


def _in_parts(message: bytes) -> list[bytes]:
    if len(message) <= PART_BYTES:
        return [message]
    cuts = ((start, start + PART_BYTES) for start in range(0, len(message), PART_BYTES))
    parts = (Part(data=message[start:end], last=end >= len(message)) for start, end in cuts)
    return [ToMember(part=part).SerializeToString() for part in parts]
