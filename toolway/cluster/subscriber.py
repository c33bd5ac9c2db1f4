"""A member's end of the Config stream: config and membership come down; ACKs, reports and discovery go up."""

import asyncio
import contextlib
import copy
import functools
import logging
import math
import random
import time
from collections.abc import Callable
from typing import Protocol, cast

import anyio
import anyio.abc
import grpc

from toolway.backoff import Backoff
from toolway.catalog import Listing, encode_listing
from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.expiries import Expiries
from toolway.cluster.problems import BackendFailure
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.snapshot_builder import SnapshotBuilder
from toolway.cluster.timings import TIMINGS, Timings
from toolway.cooperative import paced
from toolway.errors import UserError, first_error
from toolway.net import rpc
from toolway.options import MemberOptions
from toolway.telemetry import metrics
from toolway.v1.backend_pb2 import Backend
from toolway.v1.config_pb2 import Ack, Delta, Discover, Discovered, FromMember, Hello, Membership, ToMember
from toolway.v1.config_pb2_grpc import ConfigStub
from toolway.v1.sessions_pb2 import SessionMoved
from toolway.v1.status_pb2 import ERROR_KIND_TIMEOUT, Member, Report
from toolway.version import VERSION

log = logging.getLogger(__name__)

# The pause between attempts to connect grows from the first to the second.
RETRY_SECONDS = (0.05, 0.5)
# A control plane that has just started knows nobody, so former members stay listed this long.
REJOIN_SECONDS = 3
# A shorter outage, such as the start of all services together, is not worth a warning.
QUIET_SECONDS = 3
# Bounds a discovery whose backend keeps answering but never finishes.
DISCOVERY_SECONDS = 180
# A policy applies for at most this long after it has expired.
EXPIRY_SECONDS = 1

Stream = grpc.aio.StreamStreamCall[FromMember, ToMember]
_REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class Handlers(Protocol):
    async def apply(self, snapshot: Snapshot) -> None:
        """Serve this snapshot, or raise to refuse it."""

    def report(self) -> Report: ...


class WorkerHandlers(Handlers, Protocol):
    async def discover(self, backend: Backend) -> Listing: ...

    def session_moved(self, moved: SessionMoved) -> None: ...


class Subscriber:
    def __init__(
        self, member: Member, options: MemberOptions, handlers: Handlers, timings: Timings = TIMINGS
    ) -> None:
        self.member = member
        # Every member of the cluster, this one included. Replaced, never changed in place.
        self.members: list[Member] = []
        # What the control plane last said, and whom to tell of it.
        self.membership = Membership()
        self.on_membership: Callable[[Membership], None] = lambda membership: None
        self.connected = False
        # False until a control plane has said that the gateway's start is over.
        self.started = False
        # For calls on `channel`.
        self.metadata = rpc.bearer(options.token)
        self._options, self._timings = options, timings
        self._handlers = handlers
        self._replica = SnapshotBuilder()
        self._served = ConfigVersion()
        # The snapshot of that version, expired policies included. The lock is held while one is handed over.
        self._accepted, self._expiries, self._handing_over = Snapshot(), Expiries(), asyncio.Lock()
        self._current = random.randrange(len(options.control))
        self._outbox: asyncio.Queue[FromMember] = asyncio.Queue()
        self._report_due = asyncio.Event()
        self._stale: set[str] = set()
        self._listed: list[Member] = []
        self._former: list[Member] = []
        metrics.config_version(lambda: self._served.number)
        metrics.reading(
            "toolway.control.connected", "1 while a control plane is heard.", lambda: self.connected
        )
        self._patience = self._timings.silence[0]
        self._stay = self._timings.cut_off[0]
        self._leave_at = math.inf
        self._ended = asyncio.Event()

    @functools.cached_property
    def _channels(self) -> list[grpc.aio.Channel]:
        return [rpc.channel(address, self._options.tls) for address in self._options.control]

    @property
    def channel(self) -> grpc.aio.Channel:
        """The channel to the control plane in use. It changes on failover, so do not keep it."""
        return self._channels[self._current]

    def stale(self, backend: str) -> None:
        """Say that a backend's lists have changed."""
        self._stale.add(backend)
        self._report_due.set()

    def report_now(self) -> None:
        self._report_due.set()

    async def link_ended(self) -> None:
        """Returns when the current stream ends. Another stream on `channel` should then start afresh."""
        await self._ended.wait()

    async def run(self) -> None:
        """Follow the config until cancelled. Raises UserError if the token is refused from the start.

        An edge worker also stops when its token is revoked, since it would never hear of another change.
        """
        channels = self._channels
        backoff = Backoff(first=RETRY_SECONDS[0], last=RETRY_SECONDS[1], factor=1.3)
        lost, warned = anyio.current_time(), False
        expiring = asyncio.create_task(self._expire_policies())
        try:
            while True:
                address = self._options.control[self._current]
                code, reason = await self._follow()
                if self.connected:
                    backoff.reset()
                    lost, warned = anyio.current_time(), False
                self.connected = False
                if code in _REFUSED and (self.member.edge or not self._served):
                    raise UserError(
                        f"The control plane at {address} refused this {self.member.role}: {reason}"
                    )
                if not warned and anyio.current_time() - lost > QUIET_SECONDS:
                    log.warning("No link to the control plane at %s, still trying: %s", address, reason)
                    warned = True
                self._current = (self._current + 1) % len(channels)
                self._ended.set()
                self._ended = asyncio.Event()
                await anyio.sleep(backoff.next_pause())
        finally:
            expiring.cancel()
            with anyio.CancelScope(shield=True):
                for channel in channels:
                    await channel.close()

    async def _follow(self) -> tuple[grpc.StatusCode, str]:
        """Serve one stream, and say why it ended."""
        self._outbox = asyncio.Queue()
        hello = Hello(member=self.member, catalogs=self._replica.hashes.values(), version=self._served)
        hello.member.release = VERSION
        self._outbox.put_nowait(FromMember(hello=hello))
        call = ConfigStub(self.channel).Subscribe(metadata=self.metadata)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._write, call)
                tasks.start_soon(self._report)
                ending = await self._read(call, tasks)
                tasks.cancel_scope.cancel()
        finally:
            call.cancel()
        return ending

    async def _read(self, call: Stream, tasks: anyio.abc.TaskGroup) -> tuple[grpc.StatusCode, str]:
        """Only the wait for a message has a deadline, so that no snapshot is left half applied."""
        parts: list[bytes] = []
        self._leave_at = math.inf
        while anyio.current_time() < self._leave_at:
            try:
                with anyio.fail_after(self._patience):
                    message = await call.read()
            except grpc.aio.AioRpcError as error:
                return error.code(), error.details() or ""
            except TimeoutError:
                self._patience = min(2 * self._patience, self._timings.silence[1])
                # The connection may be dead without knowing it.
                self._drop_connection()
                return grpc.StatusCode.UNAVAILABLE, "it does not answer"
            if not isinstance(message, ToMember):
                return grpc.StatusCode.UNAVAILABLE, "it ended the stream"
            if message.HasField("part"):
                parts.append(message.part.data)
                if not message.part.last:
                    continue
                message, parts = ToMember.FromString(b"".join(parts)), []
            await self._receive(message, tasks)
        self._stay = min(2 * self._stay, self._timings.cut_off[1])
        self._drop_connection()
        return grpc.StatusCode.UNAVAILABLE, "it cannot reach its store"

    def _drop_connection(self) -> None:
        """The old channel closes once its calls end."""
        self._channels[self._current] = rpc.channel(self._options.control[self._current], self._options.tls)

    async def _write(self, call: Stream) -> None:
        # The reader learns why a stream broke.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await call.write(await self._outbox.get())

    async def _report(self) -> None:
        while True:
            with anyio.move_on_after(self._timings.report):
                await self._report_due.wait()
            self._report_due.clear()
            while self.connected and self._stale:
                self._outbox.put_nowait(FromMember(stale_backend=self._stale.pop()))
            self._send_report()

    def _send_report(self) -> None:
        try:
            self._outbox.put_nowait(FromMember(report=self._handlers.report()))
        except Exception:
            log.exception("Could not report to the control plane")

    async def _receive(self, message: ToMember, tasks: anyio.abc.TaskGroup) -> None:
        if not self.connected:
            self.connected = True
            self._former = self.members
            tasks.start_soon(self._forget_former)
        match message.WhichOneof("kind"):
            case "delta":
                await self._apply(message.delta)
            case "membership":
                self._set_members(message.membership)
            case "discover":
                tasks.start_soon(self._discover, message.discover)
            case "session_moved":
                cast(WorkerHandlers, self._handlers).session_moved(message.session_moved)

    async def _serve(self, snapshot: Snapshot) -> None:
        expiries = copy.copy(self._expiries)
        await self._handlers.apply(expiries.in_force(snapshot, time.time()))
        self._accepted, self._expiries = snapshot, expiries

    async def _expire_policies(self) -> None:
        """Policies expire whether or not a control plane can be reached."""
        while True:
            await anyio.sleep(EXPIRY_SECONDS)
            if self._expiries.next <= time.time():
                try:
                    async with self._handing_over:
                        await self._serve(self._accepted)
                except Exception:
                    log.exception("Could not take the expired policies out of the config")

    async def _apply(self, delta: Delta) -> None:
        snapshot = await self._replica.advance(delta)
        rejection = "; ".join(self._replica.faults.values())
        try:
            async with self._handing_over:
                await self._serve(snapshot)
            self._served = snapshot.version
        except Exception as error:
            rejection = _reason(error)
            log.error(
                "Refused config %s: %s", delta.version, rejection, exc_info=not isinstance(error, UserError)
            )
        self._outbox.put_nowait(FromMember(ack=Ack(version=self._served, rejection=rejection)))
        if delta.full:
            self._patience = self._timings.silence[0]
            self.report_now()

    def _set_members(self, membership: Membership) -> None:
        self.membership = membership
        self.on_membership(membership)
        self.started |= not membership.starting
        self._listed = list(membership.members)
        # An edge worker learns here which labels its token gives it.
        for member in self._listed if self.member.edge else ():
            if member.id == self.member.id:
                self.member.labels.update(member.labels)
        self.members = list({member.id: member for member in (*self._former, *self._listed)}.values())
        if not membership.cut_off:
            self._leave_at, self._stay = math.inf, self._timings.cut_off[0]
        elif self._served:
            self._leave_at = min(self._leave_at, anyio.current_time() + self._stay)

    async def _forget_former(self) -> None:
        await anyio.sleep(REJOIN_SECONDS)
        self._former = []
        self.members = self._listed

    async def _discover(self, request: Discover) -> None:
        answer = Discovered(id=request.id)
        try:
            with anyio.move_on_after(DISCOVERY_SECONDS) as limit:
                backend = self._replica.snapshot.backends[request.backend]
                listing = await cast(WorkerHandlers, self._handlers).discover(backend)
                answer.listing = b"".join([part async for part in paced(encode_listing(listing))])
            if limit.cancelled_caught:
                answer.error = f"it did not list its tools within {DISCOVERY_SECONDS} s"
                answer.error_kind = ERROR_KIND_TIMEOUT
        except Exception as error:
            answer.error = _reason(error)
            if isinstance(error, BackendFailure):
                answer.error_kind = error.kind
        self._outbox.put_nowait(FromMember(discovered=answer))


def _reason(error: BaseException) -> str:
    error = first_error(error)
    return (str(error) or type(error).__name__).encode(errors="replace").decode()
