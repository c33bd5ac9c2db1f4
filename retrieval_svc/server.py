"""Runs a retrieval service."""

import asyncio
import secrets
import socket
import sys

import anyio

from retrieval_svc.indexing.indexer import Indexer
from retrieval_svc.service import RetrievalService
from toolway.cluster.members import advertised
from toolway.cluster.subscriber import Subscriber
from toolway.net import rpc
from toolway.net.ports import Address
from toolway.options import RetrievalOptions
from toolway.telemetry.metrics import reading
from toolway.v1.retrieval_pb2_grpc import add_RetrievalServicer_to_server
from toolway.v1.status_pb2 import Member

# A request is a query and the caller's personal tools. Callers are not trusted, and this is read before their
# key.
MAX_REQUEST_BYTES = 3 << 20
# A search gives up the interpreter at many of its NumPy calls, and waits this long to get it back from an
# indexing thread. Python's default of 5 ms would make it take half a second.
SWITCH_SECONDS = 0.0002
# How long searches in flight have to finish at a stop.
GRACE_SECONDS = 1


async def serve(options: RetrievalOptions) -> None:
    """Runs until cancelled."""
    sys.setswitchinterval(SWITCH_SECONDS)
    limits = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
    indexer = Indexer(options)
    server, port = rpc.server(options.listen, options.tls, ["toolway.v1.Retrieval"], limits)
    service = RetrievalService(options, indexer)
    add_RetrievalServicer_to_server(service, server)
    member = Member(
        id=secrets.token_hex(8),
        role="retrieval",
        address=advertised(options.listen, port, options.advertise),
        host=socket.gethostname(),
        listen=str(Address.parse(options.listen)._replace(port=port)),
    )
    subscriber = Subscriber(member, options, service)
    reading("toolway.index.tools", "Tools in the lexical index.", lambda: indexer.report().tools)
    reading("toolway.index.embedded", "Tools in the dense index.", lambda: indexer.report().embedded)
    reading("toolway.index.degraded", "1 while search is not at its best.", lambda: bool(indexer.degraded()))
    loop = asyncio.get_running_loop()
    await server.start()
    indexer.start(lambda: loop.call_soon_threadsafe(subscriber.report_now))
    following = asyncio.create_task(service.ended_sign_ins.follow(subscriber))
    try:
        await subscriber.run()
    finally:
        following.cancel()
        with anyio.CancelScope(shield=True):
            await server.stop(GRACE_SECONDS)
        service.close()
        indexer.stop()
