"""Starts a worker, and drains it on SIGTERM."""

import asyncio
import contextlib
import gc
import os
import resource
import secrets
import signal
import socket
import ssl
from collections.abc import Callable, Iterator

import uvicorn

from dataplane.errors import BACKEND_FAILED, RpcError
from dataplane.front.app import App
from dataplane.gateway import Gateway
from dataplane.readings import export_readings
from dataplane.sessions.peer_port import PeerPort
from dataplane.trials import take_trials
from toolway.errors import UserError
from toolway.members import advertised
from toolway.options import WorkerOptions
from toolway.rpc import is_loopback, split_address
from toolway.v1.status_pb2 import Member

# While other workers exist, a draining one stays open this long, unready, for balancers to notice.
LAME_DUCK_SECONDS = 2
# Longer than the 60 s for which balancers commonly keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# For writing session records and ending backend sessions, at the very end.
PARTING_SECONDS = 2
BACKLOG = 4096
_CUT_SHORT = RpcError(BACKEND_FAILED, "The worker shut down during the call, which may have run")


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The worker handles signals itself."""
        yield


async def serve(options: WorkerOptions) -> None:
    _use_the_machine()
    listener = _bind(options.listen) if options.listen_fd is None else socket.socket(fileno=options.listen_fd)
    peer_listener = _bind(options.peer_listen)
    scheme = "https" if options.listen_tls.cert else "http"
    base_url = (options.public_url or f"{scheme}://{options.listen}").rstrip("/")
    gateway = Gateway(options, _member(options, peer_listener), base_url)
    app = App(gateway)
    export_readings(gateway)
    server = _http_server(app, options)
    peer_port = PeerPort(gateway.table, app.handle)
    await peer_port.start(peer_listener, options.tls)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(gateway.run())
        trials = tasks.create_task(take_trials(gateway))
        serving = tasks.create_task(server.serve([listener]))
        await stop.wait()
        await _drain(gateway, server)
        await asyncio.wait([serving], timeout=PARTING_SECONDS)
        serving.cancel()
        await peer_port.close()
        await gateway.table.flush(PARTING_SECONDS)
        await asyncio.wait([tasks.create_task(gateway.close())], timeout=PARTING_SECONDS)
        trials.cancel()
        following.cancel()


async def _drain(gateway: Gateway, server: uvicorn.Server) -> None:
    """Turn unready, stop taking requests, hand the sessions over, and let the running calls finish."""
    deadline = asyncio.get_running_loop().time() + gateway.options.drain_seconds

    async def until(condition: Callable[[], object]) -> None:
        while not condition() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)

    gateway.draining = True
    gateway.subscriber.report_now()
    if gateway.workers() > 1:
        server.config.timeout_lame_duck = min(LAME_DUCK_SECONDS, int(gateway.options.drain_seconds))
    server.should_exit = True
    await until(lambda: server.started and not any(one.is_serving() for one in server.servers))
    await gateway.table.flush(PARTING_SECONDS)
    # Requests that were read before the listener closed still find their sessions here.
    await asyncio.sleep(0.05)
    gateway.directory.leaving = True
    for session in list(gateway.table.sessions.values()):
        if not session.connection:
            gateway.table.let_go(session)
    await until(lambda: not gateway.calls)
    for call in list(gateway.calls):
        call.stop(_CUT_SHORT)
    await asyncio.sleep(0)
    for feed in gateway.feeds:
        if feed.stream:
            feed.stream.end()
    # Streams that this worker relays for others are cut too, and their clients reconnect.
    await until(lambda: not gateway.peers.relaying_calls())
    gateway.peers.close()


def _use_the_machine() -> None:
    """Each client and backend call takes a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A call's objects are freed by their reference counts, so frequent collections would find nothing.
    gc.set_threshold(20_000, 20, 100)


def _bind(address: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UserError(f"Cannot listen on {address}: {cause}.") from None


def _member(options: WorkerOptions, peer_listener: socket.socket) -> Member:
    host, port = peer_listener.getsockname()[:2]
    if not (is_loopback(host) or options.tls.cert or options.tls.plaintext):
        raise UserError(
            f"{options.peer_listen} is reachable from other machines, so it needs TLS. Give a certificate "
            "and key, or --plaintext if the network encrypts for it."
        )
    return Member(
        id=secrets.token_hex(6),
        role="worker",
        address=advertised(options.peer_listen, port, options.advertise),
        labels=options.labels,
        allow_commands=options.allow_commands,
        host=socket.gethostname(),
        listen=options.listen,
    )


def _http_server(app: App, options: WorkerOptions) -> _Server:
    tls = options.listen_tls
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ssl_certfile=tls.cert,
        ssl_keyfile=tls.key,
        ssl_ca_certs=tls.ca and str(tls.ca),
        ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        raise UserError(f"Cannot use {tls.cert} and {tls.key} for TLS: {error.strerror}.") from None
    return _Server(config)
