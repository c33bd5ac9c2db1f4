"""The worker's client of the retrieval services."""

import random
import time

import grpc

from toolway.cluster.subscriber import Subscriber
from toolway.identity import Caller
from toolway.net import rpc
from toolway.options import Tls
from toolway.telemetry.traces import Carrier
from toolway.v1.retrieval_pb2 import SearchRequest, SearchResponse
from toolway.v1.retrieval_pb2_grpc import RetrievalStub

# A search takes milliseconds, or a round trip to an embedding endpoint. Past this the next replica is asked.
SEARCH_SECONDS = 5
# A replica that failed is asked last for this long.
SHUN_SECONDS = 5


class _Replica:
    def __init__(self, address: str, tls: Tls) -> None:
        self.channel = rpc.channel(address, tls)
        self.search = RetrievalStub(self.channel).Search
        self.shunned_until = 0.0


class RetrievalClient:
    def __init__(self, subscriber: Subscriber, tls: Tls) -> None:
        self._subscriber, self._tls = subscriber, tls
        self._replicas: dict[str, _Replica] = {}

    async def search(self, request: SearchRequest, caller: Caller, context: Carrier) -> SearchResponse | None:
        """None if no replica answers. Raises ValueError for a query that the service refuses."""
        me = self._subscriber.member
        request.worker.labels.update(me.labels)
        request.worker.allow_commands = me.allow_commands
        metadata: tuple[tuple[str, str], ...] = (
            (("authorization", f"Bearer {caller.token}"),) if caller.token else ()
        )
        metadata += tuple(context.items())
        for replica in self._by_preference():
            try:
                return await replica.search(request, metadata=metadata, timeout=SEARCH_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
                    raise ValueError(error.details()) from None
                replica.shunned_until = time.monotonic() + SHUN_SECONDS
        return None

    def _addresses(self) -> set[str]:
        return {member.address for member in self._subscriber.members if member.role == "retrieval"}

    def _by_preference(self) -> list[_Replica]:
        now, addresses = time.monotonic(), self._addresses()
        for address in addresses - self._replicas.keys():
            self._replicas[address] = _Replica(address, self._tls)
        replicas = [self._replicas[address] for address in addresses]
        return sorted(replicas, key=lambda replica: (replica.shunned_until > now, random.random()))

    async def tend(self) -> None:
        for address in self._replicas.keys() - self._addresses():
            await self._replicas.pop(address).channel.close(SEARCH_SECONDS)

    async def close(self) -> None:
        while self._replicas:
            await self._replicas.popitem()[1].channel.close()
