"""One REST service: builds a call's request, sends it to a replica, and converts the reply."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from dataplane.backends.outbound import Operation, OutboundClient
from dataplane.backends.rest import downloads
from dataplane.backends.rest.keys import KeyPlaces
from dataplane.backends.rest.reply import is_feed, result_of
from dataplane.backends.rest.request import Built, Requests
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import Unauthorized, Unreachable
from dataplane.backends.transport.http import NO_HEADERS, UNAVAILABLE, BackendResponse
from dataplane.backends.transport.replicas import Replicas
from dataplane.protocol.exchange import Exchange
from dataplane.protocol.results import Result
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.catalog.plan import Plan, decode_plan
from toolway.net.addresses import Resolver, resolve
from toolway.v1.backend_pb2 import Backend

# Bounds the validators and decoded plans that one backend keeps. One that was dropped is built again.
MAX_PREPARED_TOOLS = 2048
# A larger reply is converted in a thread, which lets other calls run between its passes over the bytes.
MAX_INLINE_REPLY_BYTES = 4 << 20

# One thread, since a conversion briefly holds several copies of its reply.
_converter = ThreadPoolExecutor(1, "replies")
# A feed, such as a log that is followed, may never end. A read-only call gives what has arrived after this
# share of `timeout`, which is before a client with the same timeout gives up, but not before these seconds.
FEED_SHARE_OF_TIMEOUT, MIN_FEED_SECONDS = 0.75, 10.0


class _PreparedPlan:
    """What a tool's calls have in common, built at the first of them."""

    __slots__ = ("is_safe", "key_places", "method", "replicas", "reply_headers", "requests", "uri")

    def __init__(self, tool: Tool, plan: Plan, key_places: KeyPlaces, replicas: Replicas) -> None:
        self.method, self.requests = plan.method, Requests(plan)
        # Some APIs change things on GET, which an admin says with `read_only: false`.
        self.is_safe = tool.read_only
        self.key_places, self.replicas = key_places, replicas
        self.reply_headers = tuple(plan.reply_headers)
        self.uri = f"toolway://{tool.backend}/replies/{tool.name}"


class _RestCall(Operation[BackendResponse]):
    # The reply of the last attempt, once its head has arrived.
    response: BackendResponse | None = None
    why_unfinished = ""

    def __init__(
        self, backend: "RestBackend", plan: _PreparedPlan, request: Built, exchange: Exchange
    ) -> None:
        self._backend, self._plan, self._caller, self.safe = backend, plan, exchange.caller, plan.is_safe
        self._memory = exchange.memory
        self._target, self._headers, self._body = request
        if exchange.headers:
            self._headers = {name.lower(): value for name, value in exchange.headers.items()} | self._headers

    async def attempt(self, url: str, deadline: Deadline) -> BackendResponse:
        backend, plan, url = self._backend, self._plan, url.rstrip("/") + self._target
        response = self.response = await backend.outbound.send(
            plan.method, url, self._headers, self._body, self._caller, NO_HEADERS, plan.key_places
        )
        deadline.extend()
        if self.safe and is_feed(response) and not backend.config.HasField("max_timeout"):
            await self._follow(response, deadline)
        else:
            await response.read(deadline, self._memory)
        if 300 < response.status < 400:
            redact = response.redact
            response = await downloads.follow(
                response, plan.method, backend.config, backend.resolver, deadline, self._memory
            )
            response.redact = redact
        self.unavailable = response.status in UNAVAILABLE
        return response

    async def _follow(self, feed: BackendResponse, deadline: Deadline) -> None:
        outbound = self._backend.outbound
        seconds = max(outbound.timeouts.silence * FEED_SHARE_OF_TIMEOUT, MIN_FEED_SECONDS)
        try:
            async with outbound.clock.timeout(seconds):
                await feed.read(deadline, self._memory)
        except TimeoutError:
            self.why_unfinished = f"The backend had not ended it after {seconds:g} s"


class RestBackend:
    def __init__(self, config: Backend, outbound: OutboundClient, resolver: Resolver = resolve) -> None:
        self.config, self.outbound, self.resolver = config, outbound, resolver
        self._plans: dict[str, _PreparedPlan] = {}
        # By the encoded security schemes, of which a document has few combinations.
        self._key_places: dict[bytes, KeyPlaces] = {}

    async def call(self, tool: Tool, arguments: dict[str, Any] | Built, exchange: Exchange) -> Result:
        """Raises `Refused` before anything is sent, or `BackendError`."""
        plan = self._plans.get(tool.name) or self._prepare(tool)
        request = plan.requests.build(arguments) if isinstance(arguments, dict) else arguments
        call = _RestCall(self, plan, request, exchange)
        try:
            response = await self.outbound.call(call, plan.replicas)
        except Unreachable as error:
            if not (call.response and call.response.body and call.response.status < 300):
                raise
            response, call.why_unfinished = call.response, str(error)
        # One user's own credential is that user's trouble, not the backend's.
        if response.status == 401 and not self.outbound.credentials.per_user:
            self.outbound.replicas.note(Unauthorized(401))
        reply = response, plan.method, plan.reply_headers, response.redact, plan.uri, call.why_unfinished
        if len(response.body) > MAX_INLINE_REPLY_BYTES:
            result = await asyncio.wrap_future(_converter.submit(result_of, *reply))
        else:
            result = result_of(*reply)
        return msgspec.structs.replace(result, status=response.status)

    def _prepare(self, tool: Tool) -> _PreparedPlan:
        plan, outbound = decode_plan(tool.plan), self.outbound
        schemes = msgspec.msgpack.encode((plan.key, plan.named_keys))
        places = self._key_places.get(schemes) or remember(
            self._key_places, schemes, KeyPlaces(plan, self.config.api_keys), MAX_PREPARED_TOOLS
        )
        replicas = Replicas([plan.server], clock=outbound.clock) if plan.server else outbound.replicas
        prepared = _PreparedPlan(tool, plan, places, replicas)
        return remember(self._plans, tool.name, prepared, MAX_PREPARED_TOOLS)
