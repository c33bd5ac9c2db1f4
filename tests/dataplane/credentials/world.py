"""Two workers' credentials, a real control plane and an authorization server, all in this process."""

import asyncio
import contextlib
import html
import re
import time
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import anyio
from google.protobuf.json_format import ParseDict

from controlplane.server import running
from controlplane.store import Unavailable
from dataplane.credentials import Credentials, NeedsConnection
from dataplane.http.asgi import Request
from tests.support.servers.authority import Authority
from tests.support.snapshots import Clock, snapshot
from toolway.identity import Caller
from toolway.net import rpc
from toolway.options import ControlOptions, Tls, WorkerOptions
from toolway.secrets.cluster_tokens import ClusterTokens
from toolway.v1 import credentials_pb2 as pb
from toolway.v1.admin_pb2 import ApplyRequest
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.credentials_pb2_grpc import CredentialsStub

ADA, BOB = Caller("identity:ada"), Caller("identity:bob")
TOKENS = ClusterTokens(
    admin="a" * 32, cluster="c" * 32, retrieval="r" * 32, secret_key="s" * 32, read_only="o" * 32
)
ADMIN = rpc.bearer(TOKENS.admin)
OPTIONS = WorkerOptions(listen="127.0.0.1:1", control=(), token="", public_url="https://tools.example.com")
DAY = 24 * 3600


def build(clock=time.time, **backend):
    config = snapshot(backends=[{"name": "mail", "urls": ["https://mail.example.com/mcp"]} | backend])
    credentials = Credentials(None, OPTIONS, clock)
    credentials.apply(config)
    return credentials, credentials.source(config.backends["mail"])


async def serve(credentials, url, form=None):
    parts = urlsplit(url)
    request = Request("POST" if form else "GET", parts.path, parts.query.encode(), {})
    request.body = urlencode(form or {}).encode()
    for handler in credentials.pages(None):
        if page := await handler(request):
            return page
    return None


class World:
    def __init__(self, plane, channel, authority, folder):
        self.plane, self.authority, self.folder, self.clock = plane, authority, folder, Clock(time.time())
        self.admin, self.service = AdminStub(channel), CredentialsStub(channel)
        link = SimpleNamespace(
            channel=channel, metadata=rpc.bearer(TOKENS.cluster), link_ended=anyio.sleep_forever
        )
        self.workers = [Credentials(link, OPTIONS, self.clock) for _ in range(2)]
        self.oauth = {"issuer": authority.url, "client_id": "gateway", "client_secret": {"value": "hush"}}

    async def mount(self, credential=None, url="http://127.0.0.1:1/mcp", names=("mail", "other")):
        credential = credential or {"oauth": self.oauth}
        backends = [{"name": name, "urls": [url], "credential": credential} for name in names]
        people = [{"name": name, "api_key": {"value": name * 10}} for name in ("ada", "bob")]
        request = {"resources": {"backends": backends, "identities": people}, "source": "file", "prune": True}
        await self.admin.Apply(ParseDict(request, ApplyRequest()), metadata=ADMIN)
        self.config = snapshot(backends=backends)
        for worker in self.workers:
            worker.apply(self.config)

    def source(self, worker=0):
        return self.workers[worker].source(self.config.backends["mail"])

    async def token(self, caller, worker=0):
        return (
            (await self.source(worker).authorization(caller)).headers["authorization"].removeprefix("Bearer ")
        )

    async def link(self, caller, worker=0):
        """The link that a call gives, or None if the caller is connected."""
        try:
            await self.token(caller, worker)
        except NeedsConnection as needed:
            return needed.url

    async def visit(self, url, form=None):
        page = await serve(self.workers[1], url, form)
        return page.status, page.body.decode()

    async def callback(self, link, user):
        _, page = await self.visit(link)
        return self.authority.approve(html.unescape(re.search('href="(.*?)"', page)[1]), user)

    async def code(self, url, form=None):
        return re.search('id="code">(.*?)<', (await self.visit(url, form))[1])[1]

    async def tool(self, caller, **arguments):
        return await self.workers[0].connect(self.config.backends["mail"], caller, arguments)

    async def connect(self, caller):
        code = await self.code(await self.callback(await self.link(caller), caller.name))
        assert (await self.tool(caller, code=f" {code.lower()}\n"))[0]

    async def listed(self):
        found = await self.service.ListUserCredentials(pb.ListUserCredentialsRequest(), metadata=ADMIN)
        return [one.name.subject for one in found.credentials]

    def cut_store(self):
        """Gives the function that mends it."""
        store = self.plane.config.store

        async def fail(*_):
            raise Unavailable("cut")

        store.get = store.commit = fail
        return lambda: (delattr(store, "get"), delattr(store, "commit"))


@contextlib.asynccontextmanager
async def opened(folder, server=Authority):
    with server() as authority:
        async with (
            running(ControlOptions(listen="127.0.0.1:0", data_dir=folder), TOKENS) as plane,
            rpc.channel(f"127.0.0.1:{plane.port}", Tls()) as channel,
            anyio.create_task_group() as tasks,
        ):
            world = World(plane, channel, authority, folder)
            for worker in world.workers:
                tasks.start_soon(worker.run)
            await world.mount()
            yield world
            tasks.cancel_scope.cancel()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)
