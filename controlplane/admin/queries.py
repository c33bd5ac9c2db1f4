"""The Admin methods that put a question to the whole cluster."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

import grpc

from controlplane.admin.status import Overview
from controlplane.admin.trials import Trials
from controlplane.api.auth import ADMIN, READ_ONLY, Method, RpcCall
from controlplane.cluster.membership import Cluster
from controlplane.errors import FailedPrecondition, NotFound
from toolway.cluster.problems import problems
from toolway.errors import UserError
from toolway.net import rpc
from toolway.options import Tls
from toolway.v1 import admin_pb2 as pb
from toolway.v1.knowledge_pb2 import ExplainRequest
from toolway.v1.retrieval_pb2 import SearchRequest
from toolway.v1.retrieval_pb2_grpc import RetrievalStub

# A search takes milliseconds, or a round trip to an embedding endpoint. Past this the next replica is asked.
SEARCH_SECONDS = 5

_REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT: UserError, grpc.StatusCode.NOT_FOUND: NotFound}


@dataclass
class ConsoleMethods:
    overview: Overview
    cluster: Cluster
    trials: Trials
    tls: Tls
    retrieval_token: str = dataclasses.field(repr=False)

    def methods(self) -> dict[str, Method]:
        readers = (ADMIN, READ_ONLY)
        return {
            "GetOverview": Method(self._overview, readers),
            "ExplainSearch": Method(lambda request, _: self._ask_retrieval("Search", request), readers),
            "ExplainChain": Method(lambda request, _: self._ask_retrieval("Explain", request), readers),
            "TryCall": Method(self.trials.try_call, (ADMIN,)),
        }

    async def _overview(self, _: pb.GetStatusRequest, call: RpcCall) -> pb.Overview:
        status = await self.overview.status()
        found = [pb.Problem(**dataclasses.asdict(each)) for each in problems(status)]
        return pb.Overview(status=status, problems=found, read_only=call.role == READ_ONLY)

    async def _ask_retrieval(self, method: str, request: SearchRequest | ExplainRequest) -> Any:
        if not request.as_subject:
            raise UserError("Say in as_subject whose view to take, such as identity:NAME or anonymous.")
        addresses = [member.address for member in self.cluster.members.values() if member.role == "retrieval"]
        fault = "No retrieval service is connected."
        for address in random.sample(addresses, len(addresses)):
            try:
                async with rpc.channel(address, self.tls) as channel:
                    ask = getattr(RetrievalStub(channel), method)
                    return await ask(
                        request, metadata=rpc.bearer(self.retrieval_token), timeout=SEARCH_SECONDS
                    )
            except grpc.aio.AioRpcError as error:
                if refusal := _REFUSALS.get(error.code()):
                    raise refusal(error.details()) from None
                fault = f"The retrieval service at {address} failed: {error.details()}"
        raise FailedPrecondition(fault)
