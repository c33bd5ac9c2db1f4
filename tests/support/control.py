"""A control plane inside the test's process, and members that do nothing but follow it."""

import asyncio
import base64
import contextlib
import json
import secrets

import anyio
import grpc
import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

from controlplane.server import running
from toolway.catalog import Listing
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.subscriber import Subscriber
from toolway.cluster.timings import Timings
from toolway.net import rpc
from toolway.options import ControlOptions, MemberOptions, Tls
from toolway.secrets.cluster_tokens import ClusterTokens
from toolway.v1 import admin_pb2
from toolway.v1.status_pb2 import Member, Report

TOKENS = ClusterTokens(
    "admin-token", "cluster-token", "retrieval-token", "a-secret-key-of-some-length", "viewer-token"
)
PATIENCE = 90
NO_TLS = Tls()


async def eventually(condition):
    """Wait until `condition`, which may be async, gives something true, and return that."""
    with anyio.fail_after(PATIENCE):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await anyio.sleep(0.02)


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


@contextlib.asynccontextmanager
async def in_background(manager):
    """Run an async context manager in a task of its own. Gives its value and a function that ends it."""
    entered, leave = asyncio.get_running_loop().create_future(), asyncio.Event()

    async def hold():
        async with manager as value:
            entered.set_result(value)
            await leave.wait()

    async def stop():
        leave.set()
        await task

    task = asyncio.create_task(hold())
    await asyncio.wait([task, entered], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield (entered.result() if entered.done() else task.result()), stop
    finally:
        await stop()


class Client:
    def __init__(self, address, tls=NO_TLS):
        self.address = address
        self.channel = rpc.channel(address, tls)

    def start(self, method, request=None, token=TOKENS.admin, **fields):
        """`method` is of Admin unless it names a service. `fields` give the request in its JSON form."""
        name = f"toolway.v1.{method if '.' in method else 'Admin.' + method}"
        found = admin_pb2.DESCRIPTOR.pool.FindMethodByName(name)
        asks, answers = GetMessageClass(found.input_type), GetMessageClass(found.output_type)
        shape = "_".join(
            "stream" if many else "unary" for many in (found.client_streaming, found.server_streaming)
        )
        path = f"/{found.containing_service.full_name}/{found.name}"
        if request is None:
            request = ParseDict(fields, asks())
            request = iter([request]) if found.client_streaming else request
        call = getattr(self.channel, shape)(path, asks.SerializeToString, answers.FromString)
        return call(request, metadata=rpc.bearer(token), timeout=PATIENCE)

    async def call(self, method, request=None, token=TOKENS.admin, **fields):
        call = self.start(method, request, token, **fields)
        return [reply async for reply in call] if hasattr(call, "read") else await call

    async def apply(self, source="file", *, prune=False, keep=False, dry_run=False, **resources):
        flags = {"prune": prune, "keep": keep, "validate_only": dry_run}
        return await self.call("Apply", resources=resources, source=source, **flags)

    async def settle(self, **wanted):
        return await self.call("WaitForVersion", backends_tried=True, timeout=f"{PATIENCE - 5}s", **wanted)

    async def export(self):
        return b"".join(chunk.data for chunk in await self.call("Export"))

    async def restore(self, file, replace=False):
        parts = [admin_pb2.RestoreRequest(data=part, replace=replace) for part in (file[:7], file[7:])]
        return await self.call("Restore", iter(parts))


class Plane(Client):
    """Also has `config` and `sessions`, the control plane's own, and `stop`."""


def timed(**timings):
    """Nothing is collected, so that a test can compare what the store holds however long it takes."""
    return Timings(collection=(3600, 3600), **timings)


@contextlib.asynccontextmanager
async def control_plane(
    data_dir, tokens=TOKENS, listen="127.0.0.1:0", client_tls=NO_TLS, timings=None, **options
):
    options = ControlOptions(listen=listen, data_dir=data_dir, **options)
    async with in_background(running(options, tokens, timings or timed())) as (inside, stop):
        plane = Plane(f"127.0.0.1:{inside.port}", client_tls)
        plane.config, plane.sessions, plane.stop = inside.config, inside.sessions, stop
        async with plane.channel:
            yield plane


class Follower:
    """Records what a subscriber hands over. `offers` has the tools or error of each backend."""

    def __init__(self, *planes, role="worker", token=None, offers=None, tls=NO_TLS, timings=None, **member):
        token = token or (TOKENS.cluster if role == "worker" else TOKENS.retrieval)
        options = MemberOptions(
            listen="", control=tuple(plane.address for plane in planes), token=token, tls=tls
        )
        self.id = member.pop("id", secrets.token_hex(4))
        self.subscriber = Subscriber(
            Member(id=self.id, role=role, **member), options, self, timings or timed()
        )
        self.offers = {} if offers is None else offers
        self.snapshot, self.history, self.moved, self.discovered = Snapshot(), [], [], []
        self.refuses = lambda snapshot: False
        self.state = Report()

    async def __aenter__(self):
        self._task = asyncio.create_task(self.subscriber.run())
        await eventually(lambda: self.history or self._task.done())
        if self._task.done():
            self._task.result()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def holds(self, version):
        await eventually(lambda: self.snapshot.version == version)
        return self.snapshot

    async def apply(self, snapshot):
        if self.refuses(snapshot):
            raise ValueError("it does not suit me")
        self.snapshot = snapshot
        self.history.append(snapshot.version)

    def report(self):
        return self.state

    async def discover(self, backend):
        self.discovered.append(backend.name)
        offer = self.offers.get(backend.name, [])
        if isinstance(offer, Exception):
            raise offer
        return Listing(tools=[{"name": tool} if isinstance(tool, str) else tool for tool in offer])

    def session_moved(self, moved):
        self.moved.append(moved)


def mcp(name, **more):
    return {"name": name, "urls": [f"http://127.0.0.1:9/{name}"]} | more


def document(*operations, server="http://127.0.0.1:9", summary="Does it."):
    paths = {
        f"/{name}": {"get": {"operationId": name, "summary": summary, "responses": {}}} for name in operations
    }
    info = {"title": "Test", "version": "1"}
    return json.dumps(
        {"openapi": "3.1.0", "info": info, "servers": [{"url": server}], "paths": paths}
    ).encode()


def rest(name, *operations, **more):
    data = base64.b64encode(document(*operations)).decode()
    return {"name": name, "openapi": "api.json", "files": {"api.json": data}} | more


def identity(name, **more):
    return {"name": name, "api_key": {"value": f"the-api-key-of-{name}"}} | more


def allow(name, *patterns, subject="anonymous"):
    return {"name": name, "subjects": [subject], "allow": list(patterns or ["*"])}


def names(listed):
    return sorted(f"{entry.kind}/{entry.name}" for entry in listed)
