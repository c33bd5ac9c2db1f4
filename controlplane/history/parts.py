"""The parts of the history that other control planes hold.

A control plane that stores calls says in the shared store, under `history/<part>`, where it can be asked. The
record outlives the control plane for as long as its calls would, so that a query knows what is missing.
"""

import asyncio
import contextlib
import socket
import time
from typing import Any

import anyio
import grpc

from controlplane.store import Store, Unavailable
from toolway.net import rpc
from toolway.options import Tls
from toolway.secrets.cluster_tokens import ClusterTokens
from toolway.v1.history_pb2 import CallBatch, Coverage, PartAnswer, PartQuery, PartRecord
from toolway.v1.history_pb2_grpc import HistoryStub

PREFIX = "history/"
# A record is written this often at most, and only when calls arrive.
RENEW_SECONDS = 3600
STORE_SECONDS = 1
# Passing a batch on must end before its worker stops waiting.
PASS_SECONDS = 2
READ_SECONDS = 10


class Parts:
    """`address` is where the other control planes reach this one."""

    def __init__(
        self, store: Store, address: str, keep_seconds: float, tls: Tls, tokens: ClusterTokens
    ) -> None:
        self._store, self._keep_seconds, self._tls, self._tokens = store, keep_seconds, tls, tokens
        self._address, self._host = address, socket.gethostname()
        self._known: dict[str, PartRecord] = {}
        self._announced = 0.0

    async def announce(self, part: str, *, renew: bool) -> None:
        """Without `renew`, it only corrects the address in a record that exists."""
        now = time.time()
        if not self._store.shared or now - self._announced < RENEW_SECONDS or not await self._refresh():
            return
        own = PartRecord(address=self._address, host=self._host)
        own.expire_time = now + RENEW_SECONDS + self._keep_seconds
        if not renew:
            if part not in self._known:
                return
            own.expire_time = self._known[part].expire_time
        # A part whose place this one has taken is gone for good, as after the loss of a disk.
        gone = [
            PREFIX + other
            for other, record in self._known.items()
            if other != part
            and (record.expire_time < now or (record.host, record.address) == (own.host, own.address))
        ]
        with contextlib.suppress(Unavailable), anyio.move_on_after(STORE_SECONDS):
            await self._store.commit({}, {PREFIX + part: own.SerializeToString()}, gone)
            self._announced = now if renew else 0

    async def read(self, query: PartQuery, own: str) -> list[PartAnswer]:
        """The answers of all parts but `own`. That of a part which gave none says so."""
        if not self._store.shared:
            return []
        unknown = "The store does not answer, so there may be parts of the history that were not asked."
        answers = [] if await self._refresh() else [_missing(unknown)]
        now = time.time()
        others = [part for part, record in self._known.items() if part != own and record.expire_time > now]
        return answers + await asyncio.gather(
            *(self._read(part, self._known[part], query) for part in others)
        )

    async def pass_on(self, batch: CallBatch) -> bool:
        """Whether the part that the batch names has it now."""
        await self._refresh()
        if record := self._known.get(batch.part):
            # It goes no further from there.
            batch.resent = False
            with contextlib.suppress(grpc.aio.AioRpcError):
                return bool(
                    (await self._ask(record, "Append", batch, self._tokens.cluster, PASS_SECONDS)).stored
                )
        return False

    async def _read(self, part: str, record: PartRecord, query: PartQuery) -> PartAnswer:
        try:
            answer: PartAnswer = await self._ask(record, "ReadPart", query, self._tokens.admin, READ_SECONDS)
            if answer.part == part:
                return answer
            cause = "Another control plane answers there. Check --advertise."
        except grpc.aio.AioRpcError as error:
            is_silent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
            cause = "It does not answer." if is_silent else error.details() or error.code().name
        return _missing(f"The calls of the control plane at {record.address} are left out. {cause}")

    async def _ask(self, record: PartRecord, method: str, request: Any, token: str, seconds: float) -> Any:
        async with rpc.channel(record.address, self._tls) as channel:
            return await getattr(HistoryStub(channel), method)(
                request, metadata=rpc.bearer(token), timeout=seconds
            )

    async def _refresh(self) -> bool:
        with contextlib.suppress(Unavailable), anyio.move_on_after(STORE_SECONDS):
            _, entries = await self._store.scan(PREFIX)
            self._known = {
                each.key.removeprefix(PREFIX): PartRecord.FromString(each.value) for each in entries
            }
            return True
        return False


def _missing(why: str) -> PartAnswer:
    return PartAnswer(coverage=Coverage(missing=[why]))
