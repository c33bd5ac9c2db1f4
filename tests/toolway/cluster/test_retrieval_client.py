"""The client of the retrieval services, against gRPC servers that fail as they are told."""

import contextlib

import grpc
import pytest

from tests.support.snapshots import Clock
from toolway.cluster.retrieval import SHUN_SECONDS, RetrievalClient, RetrievalFailed, RetrievalRefused
from toolway.options import Tls
from toolway.v1.retrieval_pb2 import SearchRequest, SearchResponse
from toolway.v1.retrieval_pb2_grpc import RetrievalServicer, add_RetrievalServicer_to_server
from toolway.v1.status_pb2 import Member

pytestmark = pytest.mark.anyio
Code = grpc.StatusCode


class Service(RetrievalServicer):
    def __init__(self, code=None):
        self.code, self.asked = code, 0

    async def Search(self, request, context):
        self.asked += 1
        if self.code:
            await context.abort(self.code, "The token is for another audience.")
        return SearchResponse(version="s/1")


@contextlib.asynccontextmanager
async def searching(*services, clock=None):
    members = []
    async with contextlib.AsyncExitStack() as stack:
        for service in services:
            server = grpc.aio.server()
            add_RetrievalServicer_to_server(service, server)
            port = server.add_insecure_port("127.0.0.1:0")
            members.append(Member(role="retrieval", address=f"127.0.0.1:{port}"))
            await server.start()
            stack.push_async_callback(server.stop, None)
        client = RetrievalClient(lambda: members, Tls(), clock or Clock())
        stack.push_async_callback(client.close)
        yield lambda: client.ask("Search", SearchRequest(query="refund"), ())


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (Code.UNAUTHENTICATED, "another audience"),
        (Code.INTERNAL, "INTERNAL"),
        (Code.UNAVAILABLE, "unreachable"),
    ],
)
async def test_a_failure_gives_its_true_reason_and_is_logged_once(code, reason, caplog):
    async with searching(Service(code)) as search:
        for _ in range(3):
            with pytest.raises(RetrievalFailed, match=reason):
                await search()
    assert caplog.text.count(code.name) == 1


async def test_a_refused_request_is_not_sent_to_another_replica():
    services = Service(Code.INVALID_ARGUMENT), Service(Code.INVALID_ARGUMENT)
    async with searching(*services) as search:
        with pytest.raises(RetrievalRefused):
            await search()
    assert sum(service.asked for service in services) == 1


@pytest.mark.parametrize(("code", "is_shunned"), [(Code.UNAVAILABLE, True), (Code.UNAUTHENTICATED, False)])
async def test_only_a_replica_that_is_down_is_asked_last_and_only_for_a_while(code, is_shunned):
    failing, clock = Service(code), Clock()
    async with searching(failing, Service(), clock=clock) as search:
        for period in (1, 2):
            for _ in range(40):
                assert (await search()).version == "s/1"
            assert (failing.asked == period) == is_shunned
            clock.now += SHUN_SECONDS
