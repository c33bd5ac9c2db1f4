"""Session records in the control plane's store."""

from collections.abc import Awaitable, Sequence
from typing import TypeVar

import grpc

from toolway.cluster.subscriber import Subscriber
from toolway.v1.sessions_pb2 import GetSessionRequest, RenewSessionsRequest, SessionMoved, SessionRecord
from toolway.v1.sessions_pb2_grpc import SessionsStub

# Long enough for etcd to elect a leader, and short enough for a client to wait.
STORE_SECONDS = 3

T = TypeVar("T")


class StoreDown(Exception):
    """No control plane answered. A write may have happened all the same."""


class Conflict(Exception):
    """The record is not as it was read."""


class RecordRefused(Exception):
    """The store will not keep this record: the caller has too many, for one."""


class _Missing(Exception):
    pass


_FAULTS: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.NOT_FOUND: _Missing,
    grpc.StatusCode.ABORTED: Conflict,
    grpc.StatusCode.RESOURCE_EXHAUSTED: RecordRefused,
    grpc.StatusCode.INVALID_ARGUMENT: RecordRefused,
    grpc.StatusCode.FAILED_PRECONDITION: RecordRefused,
}


class Records:
    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber = subscriber

    @property
    def reachable(self) -> bool:
        return self._subscriber.connected

    async def get(self, session_id: str) -> SessionRecord | None:
        request, metadata = GetSessionRequest(id=session_id), self._subscriber.metadata
        try:
            return await _answer(self._stub().GetSession(request, metadata=metadata, timeout=STORE_SECONDS))
        except _Missing:
            return None

    async def put(self, record: SessionRecord) -> SessionRecord:
        metadata = self._subscriber.metadata
        return await _answer(self._stub().PutSession(record, metadata=metadata, timeout=STORE_SECONDS))

    async def renew(self, ids: Sequence[str]) -> Sequence[SessionMoved]:
        request = RenewSessionsRequest(owner=self._subscriber.member.id, ids=ids)
        call = self._stub().RenewSessions(request, metadata=self._subscriber.metadata, timeout=STORE_SECONDS)
        return (await _answer(call)).moved

    def _stub(self) -> SessionsStub:
        if not self.reachable:
            raise StoreDown
        return SessionsStub(self._subscriber.channel)


async def _answer(call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise _FAULTS.get(error.code(), StoreDown)(error.details()) from None
