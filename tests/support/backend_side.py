"""Drives an `McpServer` as the client side of a worker does."""

import asyncio
import contextlib
import json
import secrets

from google.protobuf.json_format import ParseDict
from msgspec import Raw

from dataplane.backends.clock import SYSTEM_CLOCK
from dataplane.backends.mount import Upstream
from dataplane.credentials import Credentials
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.exchange import ClientProfile
from toolway.identity import ANONYMOUS
from toolway.options import WorkerOptions
from toolway.v1.backend_pb2 import Backend

LEGACY_CLIENT, MODERN_CLIENT = ClientProfile("2025-11-25"), ClientProfile("2026-07-28")
ASKABLE = {"elicitation": {}, "roots": {}}


class Recorder:
    """Both an `Exchange` and, by `listener`, a `Listener`. It answers a question with its own name."""

    def __init__(self, client=LEGACY_CLIENT, name="first", progress=False, log_level=None, headers=None):
        self.caller, self.client, self.name = ANONYMOUS, client, name
        self.wants_progress, self.log_level, self.headers = progress, log_level, headers or {}
        self.told, self.asked, self.memory = [], [], None
        self.ready = asyncio.Event()
        self.ready.set()

    async def notify(self, method, params):
        await self.ready.wait()
        self.told.append((method, plain(params)))

    async def ask(self, method, params):
        self.asked.append(plain(params))
        await self.ready.wait()
        return {"action": "accept", "content": {"by": self.name}}


class Hearer:
    def __init__(self):
        self.heard, self.bindings = [], []

    def notify(self, method, params):
        self.heard.append((method, plain(params)))

    async def ask(self, method, params):
        raise RpcError(-32601, "Nobody can be asked")

    async def bound(self, binding):
        self.bindings.append(binding)


def plain(params):
    return {
        key: json.loads(bytes(value)) if isinstance(value, Raw) else value for key, value in params.items()
    }


def source_of(config):
    """The credential source that a worker builds for a backend."""
    return Credentials(None, WorkerOptions(listen="127.0.0.1:1", control=(), token="")).source(config)


class Mounted:
    def __init__(self, credentials=None, clock=SYSTEM_CLOCK, **fields):
        self.config = config = ParseDict({"name": "small"} | fields, Backend())
        self.stale = asyncio.Event()
        self.upstream = Upstream(
            config, list(config.urls), credentials or source_of(config), self.stale.set, clock
        )
        self.backend, self.replicas = self.upstream.mcp, self.upstream.replicas

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.upstream.close(keep_state=True)

    async def tools(self):
        return [json.loads(bytes(tool)) for tool in (await self.backend.discover()).tools]

    async def session(self, client=LEGACY_CLIENT, binding=None, key=None):
        with contextlib.suppress(BackendError):
            await self.backend.stateful(client)
        hearer = Hearer()
        return Session(
            self.backend.session(key or secrets.token_hex(4), ANONYMOUS, client, hearer, binding), hearer
        )


class Session:
    def __init__(self, inner, hearer):
        self.inner, self.heard, self.bindings = inner, hearer.heard, hearer.bindings

    async def call(self, name, exchange=None, **arguments):
        exchange = exchange or Recorder(self.inner.client)
        reply = await self.inner.request("tools/call", {"name": name, "arguments": arguments}, exchange)
        return json.loads(bytes(reply.result))["content"][0]["text"]
