"""Sends the lines of tool calls to the control plane's history, in batches, so that no call waits for it.

A batch names the one part of the history that may store it. Once an attempt has gone unanswered, that name
stays, so a failover cannot put the batch into two parts.

A worker that stops takes leave of each part that has heard from it. Without that, the part's answers warn
that calls may be missing.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import anyio
import grpc
import zstandard

from dataplane.background import every
from toolway.audit import CallLine, encode_lines
from toolway.cluster.limits import RESEND_SECONDS
from toolway.cluster.link import ControlLink
from toolway.identity import Caller
from toolway.telemetry import metrics
from toolway.v1.history_pb2 import AppendResponse, CallBatch
from toolway.v1.history_pb2_grpc import HistoryStub

log = logging.getLogger(__name__)

# How long a call waits to be sent, and so what a worker that is killed takes with it.
SEND_SECONDS = 2
# Compressing a batch holds up the worker's calls, and this much takes about a millisecond.
BATCH_TEXT_BYTES = 2 << 20
# Bounds memory while no control plane takes batches: about half a million calls. The oldest go first.
MAX_WAITING_BYTES = 16 << 20
# What a batch costs in memory beside its content.
BATCH_BYTES = 1024
ANSWER_SECONDS = 5
# A worker that is stopping waits this long for its last batches to be taken.
PARTING_SECONDS = 1.5


class Link(ControlLink, Protocol):
    connected: bool


@dataclass(slots=True, eq=False)
class _Waiting:
    batch: CallBatch
    calls: int
    # When its first call ended, in microseconds since 1970.
    since: int
    size: int
    first_sent: float = 0


class HistorySender:
    def __init__(
        self,
        link: Link,
        worker: str = "",
        max_bytes: int = MAX_WAITING_BYTES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._link, self._worker, self._max_bytes, self._clock = link, worker, max_bytes, clock
        # False while the control plane keeps no history.
        self.is_on = True
        # The lines of the next batch, their number, and the time of the first.
        self._text, self._calls, self._since = bytearray(), 0, 0
        self._groups: dict[str, tuple[str, ...]] = {}
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._part = ""
        self._parts_used: set[str] = set()
        self._has_had_calls = asyncio.Event()
        self._sending = asyncio.Lock()
        # The next batch, which takes the count of what is lost meanwhile.
        self._next = CallBatch()
        self.lost = 0
        self._error = ""
        metrics.reading(
            "toolway.history.lost", "Calls that never reached the history, so far.", lambda: self.lost
        )

    def add(self, lines: Sequence[CallLine], callers: Iterable[Caller]) -> None:
        """The lines are encoded at once, so the caller may change them afterwards."""
        if not self._calls:
            self._since = int(lines[0].time.timestamp() * 1e6)
            self._has_had_calls.set()
        self._text += encode_lines(lines)
        self._calls += len(lines)
        for caller in callers:
            self._groups[caller.subject] = caller.groups
        if len(self._text) >= BATCH_TEXT_BYTES:
            self._close_batch()

    @property
    def fault(self) -> str:
        """Why calls are not reaching the history, if they are not."""
        lost = f"; {self.lost:,} calls are lost so far" if self.lost else ""
        return self._error and f"its calls do not reach the history: {self._error.rstrip('.')}{lost}"

    @property
    def unsent(self) -> int:
        return self._calls + sum(waiting.calls for waiting in self._waiting)

    async def run(self) -> None:
        # The first calls go at once, so that the history knows of this worker if it is killed.
        await self._has_had_calls.wait()
        await self._round()
        await every(SEND_SECONDS, self._round)

    async def _round(self) -> None:
        await self.send()
        if not self.is_on:
            # The next control plane may keep a history.
            await self._link.link_ended()
            self.is_on = True

    async def send(self) -> None:
        """Send all that waits, as far as the control plane takes it."""
        async with self._sending:
            # A count of losses alone must not push out calls that still wait.
            if self._calls or (self._next.lost_calls and not self._waiting):
                self._close_batch()
            if not self._link.connected:
                return
            try:
                for waiting in list(self._waiting):
                    if waiting in self._waiting:
                        await self._deliver(waiting)
                self._error = ""
            except grpc.aio.AioRpcError as error:
                self._error = error.details() or error.code().name

    async def close(self) -> None:
        with anyio.move_on_after(PARTING_SECONDS):
            await self.send()
            if self._link.connected and not self.unsent:
                await asyncio.gather(*map(self._take_leave, self._parts_used))
        if unsent := self.unsent:
            log.error("%s calls could not be sent to the history, and are lost", unsent)

    async def _take_leave(self, part: str) -> None:
        batch = CallBatch(id=secrets.token_hex(12), part=part, lines=zstandard.compress(b""), parting=True)
        # With this, a control plane that holds another part passes the batch on.
        batch.resent = True
        with contextlib.suppress(grpc.aio.AioRpcError):
            await self._append(batch)

    def _close_batch(self) -> None:
        batch, calls, self._next, self._calls = self._next, self._calls, CallBatch(), 0
        batch.id, batch.lines = secrets.token_hex(12), zstandard.compress(self._text, 1)
        self._text.clear()
        for subject, groups in self._groups.items():
            if groups:
                batch.groups[_encodable(subject)].names.extend(map(_encodable, groups))
        self._groups.clear()
        since = batch.lost_since or self._since
        self._waiting.append(waiting := _Waiting(batch, calls, since, batch.ByteSize() + BATCH_BYTES))
        self._waiting_bytes += waiting.size
        while self._waiting_bytes > self._max_bytes:
            self._give_up(self._waiting[0])

    async def _deliver(self, waiting: _Waiting) -> None:
        batch = waiting.batch
        if not batch.resent:
            waiting.first_sent = self._clock()
        elif self._clock() - waiting.first_sent > RESEND_SECONDS:
            return self._give_up(waiting)
        # The first answer of a control plane may only say which part is its own.
        for _ in range(2):
            if not batch.resent:
                batch.part = self._part
            try:
                answer = await self._append(batch)
            except grpc.aio.AioRpcError as error:
                batch.resent = bool(batch.part)
                # A batch that will never be taken must not hold up those behind it.
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    self._give_up(waiting)
                raise
            self._part, self.is_on = answer.part, bool(answer.part)
            if answer.stored:
                self._parts_used.add(batch.part)
            if answer.stored or not self.is_on:
                return self._remove(waiting)
            if batch.resent:
                break
        return None

    async def _append(self, batch: CallBatch) -> AppendResponse:
        stub, batch.worker = HistoryStub(self._link.channel), self._worker
        return await stub.Append(batch, metadata=self._link.metadata, timeout=ANSWER_SECONDS)

    def _give_up(self, waiting: _Waiting) -> None:
        self._remove(waiting)
        self.lost += waiting.calls
        self._next.lost_calls += waiting.calls + waiting.batch.lost_calls
        self._next.lost_since = min(self._next.lost_since or waiting.since, waiting.since)

    def _remove(self, waiting: _Waiting) -> None:
        # The batch may have been pushed out while it was on its way.
        with contextlib.suppress(ValueError):
            self._waiting.remove(waiting)
            self._waiting_bytes -= waiting.size


def _encodable(claimed: str) -> str:
    """A token's claims can hold a lone surrogate, which protobuf refuses."""
    return claimed.encode(errors="replace").decode()
