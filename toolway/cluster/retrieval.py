"""The client of a cluster's retrieval services, for workers and the console alike."""

import logging
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from toolway.net import rpc
from toolway.options import Tls
from toolway.v1.retrieval_pb2_grpc import RetrievalStub
from toolway.v1.status_pb2 import Member

log = logging.getLogger(__name__)

# A search takes milliseconds, or a round trip to an embedding endpoint. Past this the next replica is asked.
SEARCH_SECONDS = 5
# A replica that did not answer is asked last for this long.
SHUN_SECONDS = 5
# A failure that every search meets is logged this often.
LOG_SECONDS = 10

_Code = grpc.StatusCode
_REFUSALS = (_Code.INVALID_ARGUMENT, _Code.NOT_FOUND, _Code.RESOURCE_EXHAUSTED)
_OUTAGES = (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED)


class RetrievalRefused(Exception):
    """The request is at fault, so another replica would refuse it too."""

    def __init__(self, error: grpc.aio.AioRpcError) -> None:
        super().__init__(error.details())
        self.code = error.code()


class RetrievalFailed(Exception):
    """No replica gave an answer. The message says why, and holds no address."""


class _Replica:
    def __init__(self, address: str, tls: Tls) -> None:
        self.address, self.channel = address, rpc.channel(address, tls)
        self.stub = RetrievalStub(self.channel)
        self.shunned_until = self.quiet_until = 0.0


class RetrievalClient:
    def __init__(
        self, members: Callable[[], Iterable[Member]], tls: Tls, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._members, self._tls, self._clock = members, tls, clock
        self._replicas: dict[str, _Replica] = {}

    async def ask(self, method: str, request: object, metadata: tuple[tuple[str, str], ...]) -> Any:
        """Ask each replica in turn until one answers."""
        reason = "No retrieval service is connected"
        for replica in self._by_preference():
            try:
                return await getattr(replica.stub, method)(request, metadata=metadata, timeout=SEARCH_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS:
                    raise RetrievalRefused(error) from None
                reason = self._failed(replica, error)
        raise RetrievalFailed(reason)

    def _failed(self, replica: _Replica, error: grpc.aio.AioRpcError) -> str:
        code, now = error.code(), self._clock()
        if now >= replica.quiet_until:
            replica.quiet_until = now + LOG_SECONDS
            log.warning(
                "The retrieval service at %s failed: %s: %s", replica.address, code.name, error.details()
            )
        if code in _OUTAGES:
            replica.shunned_until = now + SHUN_SECONDS
            return "The retrieval service is unreachable"
        if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
            return f"The retrieval service did not accept the caller ({(error.details() or '').rstrip('.')})"
        return f"The retrieval service failed with {code.name}"

    def _addresses(self) -> set[str]:
        return {member.address for member in self._members() if member.role == "retrieval"}

    def _by_preference(self) -> list[_Replica]:
        now, addresses = self._clock(), self._addresses()
        for address in addresses - self._replicas.keys():
            self._replicas[address] = _Replica(address, self._tls)
        replicas = [self._replicas[address] for address in addresses]
        return sorted(replicas, key=lambda replica: (replica.shunned_until > now, random.random()))

    async def close_departed(self) -> None:
        for address in self._replicas.keys() - self._addresses():
            await self._replicas.pop(address).channel.close(SEARCH_SECONDS)

    async def close(self) -> None:
        while self._replicas:
            await self._replicas.popitem()[1].channel.close()
