"""Starts a worker, and drains it on SIGTERM."""

import asyncio
import contextlib
import gc
import math
import resource
import secrets
import signal
import socket
from collections.abc import Callable

from dataplane.errors import BACKEND_FAILED, RpcError
from dataplane.front.server import Server
from dataplane.gateway import Gateway
from dataplane.peers.server import PeerServer
from toolway.cluster.members import advertised
from toolway.net.ports import Address, bind, require_tls
from toolway.options import WorkerOptions
from toolway.secrets.cluster_tokens import values
from toolway.secrets.worker_tokens import edge_of, id_prefix
from toolway.v1.status_pb2 import Member

# While other workers exist, a draining one stays open this long, unready, for balancers to notice.
LAME_DUCK_SECONDS = 2
# Then the connections that it has accepted get this long to send a request.
LAST_CALL_SECONDS = 1
# For writing session records and ending backend sessions, at the very end.
PARTING_SECONDS = 2
_CUT_SHORT = RpcError(BACKEND_FAILED, "The worker shut down during the call, which may have run")


async def serve(options: WorkerOptions) -> None:
    _use_the_machine()
    listener = (
        bind(Address.parse(options.listen), "MCP")
        if options.listen_fd is None
        else socket.socket(fileno=options.listen_fd)
    )
    peer_listener = bind(Address.parse(options.peer_listen), "other workers")
    member = _member(options, peer_listener)
    relay_listener = None if member.edge else _relay_listener(options, member)
    gateway = Gateway(options, member)
    if relay_listener:
        await gateway.sites.start(relay_listener, options.tls)
    server = Server(gateway.app, gateway.memory, options.listen_tls, listener)
    peer_server = PeerServer(gateway.table, gateway.app.handle, gateway.held.serve_peer, gateway.lend)
    await peer_server.start(peer_listener, options.tls)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(gateway.run())
        serving = tasks.create_task(server.run_until_stopped())
        await stop.wait()
        await _drain(gateway, server)
        await asyncio.wait([serving], timeout=PARTING_SECONDS)
        serving.cancel()
        await peer_server.close()
        await gateway.table.flush(PARTING_SECONDS)
        await asyncio.wait([tasks.create_task(gateway.close())], timeout=PARTING_SECONDS)
        following.cancel()


async def _drain(gateway: Gateway, server: Server) -> None:
    """Turn unready, stop taking requests, hand the sessions over, and let the running calls finish."""
    deadline = asyncio.get_running_loop().time() + gateway.options.drain_seconds

    async def until(condition: Callable[[], object]) -> None:
        while not condition() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)

    gateway.state.draining = True
    gateway.subscriber.report_now()
    gateway.uplinks.leave()
    await until(lambda: server.started)
    notice = min(LAME_DUCK_SECONDS, gateway.options.drain_seconds) if gateway.workers() > 1 else 0
    if not notice:
        # No other worker can bring the answers to their questions.
        running = set(gateway.calls)
        await until(lambda: running.isdisjoint(gateway.calls))
    # Meanwhile each response closes its connection, so that clients move on between two requests.
    server.config.timeout_lame_duck = math.ceil(notice) and math.ceil(notice) + LAST_CALL_SECONDS
    server.should_exit = True
    await asyncio.sleep(notice)
    server.stop_accepting()
    await asyncio.sleep(notice and LAST_CALL_SECONDS + 0.2)
    await gateway.table.flush(PARTING_SECONDS)
    gateway.directory.leaving = True
    for session in list(gateway.table.sessions.values()):
        if not session.connection:
            gateway.table.let_go(session)
    await until(lambda: not (gateway.calls or gateway.uplinks.is_busy))
    for call in list(gateway.calls):
        call.stop(_CUT_SHORT)
    await asyncio.sleep(0)

    def all_answered() -> bool:
        gateway.streams.end_all()
        gateway.peers.cut_streams()
        return not server.server_state.tasks

    await until(all_answered)


def _use_the_machine() -> None:
    """Each client and backend call takes a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A call's objects are freed by their reference counts, so frequent collections would find nothing.
    gc.set_threshold(20_000, 20, 100)


def _member(options: WorkerOptions, peer_listener: socket.socket) -> Member:
    host, port = peer_listener.getsockname()[:2]
    require_tls(Address(host, port), options.tls, "other workers")
    edge = edge_of("".join(values(options.token)[:1]))
    return Member(
        id=id_prefix(edge) + secrets.token_hex(6),
        role="worker",
        address=advertised(options.peer_listen, port, options.advertise),
        labels=options.labels,
        allow_commands=options.allow_commands,
        host=socket.gethostname(),
        listen=options.listen,
        edge=edge,
        base_url=options.base_url,
    )


def _relay_listener(options: WorkerOptions, member: Member) -> socket.socket:
    """Also notes in `member` where edge workers reach it."""
    listener = bind(Address.parse(options.relay_listen), "edge workers")
    host, port = listener.getsockname()[:2]
    require_tls(Address(host, port), options.tls, "edge workers")
    member.relay_address = advertised(options.relay_listen, port, options.relay_advertise)
    return listener
