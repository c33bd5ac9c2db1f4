"""The HTTP+SSE transport of 2024-11-05. One GET stream is the session, and carries every reply."""

import asyncio
import contextlib
from collections.abc import Mapping
from urllib.parse import urljoin

from dataplane.backends.mcp.connections.base import EVENT_STREAM, POST_HEADERS, Connection, ConnectionOwner
from dataplane.backends.mcp.connections.framing import Events
from dataplane.backends.mcp.connections.negotiation import Route
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.backends.mcp.connections.statuses import is_stream, read_failure
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.cookies import CookieJar
from dataplane.backends.transport.errors import SessionGone
from dataplane.backends.transport.http import NO_HEADERS, BackendResponse, same_origin
from dataplane.background import spawn
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.jsonrpc import Message
from toolway.identity import Caller
from toolway.v1.status_pb2 import ERROR_KIND_CUT_OFF, ERROR_KIND_PROTOCOL, ERROR_KIND_SESSION_GONE

# A Streamable HTTP server may open a stream too, but never names an endpoint on it.
ENDPOINT_SECONDS = 10.0


class SseConnection(Connection):
    def __init__(self, owner: ConnectionOwner, replica: str, outbound: OutboundClient) -> None:
        super().__init__(owner, Route.SSE, replica)
        self._outbound = outbound
        self._url = ""
        self.cookies = CookieJar()
        self._reader: asyncio.Task[None] | None = None

    async def greet(self, pinned: str, revision: str) -> None:
        response = await self._outbound.send(
            "GET", self.replica, EVENT_STREAM, None, self.owner.caller, cookies=self.cookies
        )
        if response.status >= 300 or not is_stream(response):
            raise await read_failure(response, in_session=False)
        named = asyncio.Event()
        self._reader = spawn(self._read(response, named))
        self._reader.add_done_callback(lambda _: response.close())
        self._reader.add_done_callback(lambda _: named.set())
        with contextlib.suppress(TimeoutError):
            async with self._outbound.clock.timeout(ENDPOINT_SECONDS):
                await named.wait()
        if not same_origin(self._url, self.replica):
            raise BackendError(
                "Its stream names no endpoint on the same origin", sent=False, kind=ERROR_KIND_PROTOCOL
            )
        await super().greet(pinned, revision)

    async def _read(self, response: BackendResponse, named: asyncio.Event) -> None:
        events = Events()
        error = BackendError("The backend closed its stream", sent=True, kind=ERROR_KIND_CUT_OFF)
        try:
            while chunk := await response.chunk():
                for event in events.feed(chunk):
                    with contextlib.suppress(RpcError, ValueError):
                        if event.name != b"endpoint":
                            self.receive(self.redacted(event.data, response))
                        elif not self._url:
                            self._url = urljoin(response.url, event.data.decode().strip())
                            named.set()
                if wait := self.count_unfinished(events.size):
                    await wait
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
        response = await self._outbound.send(
            "POST", self._url, POST_HEADERS, body, caller, forwarded, cookies=self.cookies
        )
        self.redact = response.redact
        if response.status >= 300:
            error = await read_failure(response, in_session=True)
            if isinstance(error, SessionGone):
                self.lose(
                    BackendError(
                        "The backend ended its session during the call",
                        sent=True,
                        kind=ERROR_KIND_SESSION_GONE,
                    )
                )
            raise error
        response.discard()

    async def release(self, *, end_state: bool) -> None:
        if self._reader:
            self._reader.cancel()
