"""The HTTP+SSE transport of 2024-11-05. One GET stream is the session, and carries every reply."""

import asyncio
import contextlib
from collections.abc import Mapping
from urllib.parse import urljoin

from dataplane.backends.mcp.connections.base import NO_HEADERS, Connection, ConnectionOwner
from dataplane.backends.mcp.connections.endpoint import EVENT_STREAM, POST_HEADERS, Endpoint, is_stream
from dataplane.backends.mcp.connections.framing import Events
from dataplane.backends.mcp.connections.negotiation import Route
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.backends.transport.errors import SessionGone
from dataplane.backends.transport.http import BackendResponse, same_origin
from dataplane.background import spawn
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.jsonrpc import Message
from toolway.identity import Caller

# A Streamable HTTP server may open a stream too, but never names an endpoint on it.
ENDPOINT_SECONDS = 10.0


class SseConnection(Connection):
    def __init__(self, owner: ConnectionOwner, replica: str, endpoint: Endpoint) -> None:
        super().__init__(owner, Route.SSE, replica)
        self._endpoint = endpoint
        self._url = ""
        self._reader: asyncio.Task[None] | None = None

    async def greet(self, pinned: str) -> None:
        response = await self._endpoint.send("GET", self.replica, EVENT_STREAM, None, self.owner.caller)
        if response.status >= 300 or not is_stream(response):
            raise await self._endpoint.failure(response, None, False, False)
        named = asyncio.Event()
        self._reader = spawn(self._read(response, named))
        self._reader.add_done_callback(lambda _: response.close())
        self._reader.add_done_callback(lambda _: named.set())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ENDPOINT_SECONDS):
                await named.wait()
        if not same_origin(self._url, self.replica):
            raise BackendError("Its stream names no endpoint on the same origin", sent=False)
        await super().greet(pinned)

    async def _read(self, response: BackendResponse, named: asyncio.Event) -> None:
        events = Events()
        error = BackendError("The backend closed its stream", sent=True)
        try:
            while chunk := await response.chunk():
                for event in events.feed(chunk):
                    with contextlib.suppress(RpcError, ValueError):
                        if event.name == b"message":
                            self.receive(self.redacted(event.data, response))
                        elif event.name == b"endpoint" and not self._url:
                            self._url = urljoin(response.url, event.data.decode().strip())
                            named.set()
        except BackendError as failure:
            error = failure
        self.lose(error)

    async def _exchange(self, call: PendingRequest, body: bytes, headers: Mapping[str, str]) -> Message:
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        call.reply = reply
        try:
            await self.send(body, call.exchange.caller, call.exchange.headers)
            return await reply
        finally:
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # The POST's own failure is the one that is raised.

    async def send(
        self, body: bytes, caller: Caller | None, forwarded: Mapping[str, str] = NO_HEADERS
    ) -> None:
        if self.ended.is_set():
            raise SessionGone
        response = await self._endpoint.send("POST", self._url, POST_HEADERS, body, caller, forwarded)
        self.redact = response.redact
        if response.status >= 300:
            error = await self._endpoint.failure(response, None, False, True)
            if isinstance(error, SessionGone):
                self.lose(BackendError("The backend ended its session during the call", sent=True))
            raise error
        response.discard()

    async def release(self, *, end_state: bool) -> None:
        if self._reader:
            self._reader.cancel()
