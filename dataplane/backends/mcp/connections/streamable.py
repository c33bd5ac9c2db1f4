"""Streamable HTTP, in both eras. Each request is a POST, whose response the calling task reads itself."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from dataplane.backends.mcp.connections.base import (
    EVENT_STREAM,
    POST_HEADERS,
    Connection,
    ConnectionOwner,
    best_effort,
)
from dataplane.backends.mcp.connections.framing import Events
from dataplane.backends.mcp.connections.negotiation import Route
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.backends.mcp.connections.statuses import is_stream, read_failure
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.cookies import CookieJar
from dataplane.backends.transport.errors import SessionGone, TurnedAway, Unreachable
from dataplane.backends.transport.http import BackendResponse
from dataplane.backends.transport.room import SMALL_REPLY_BYTES, ReplyRoom
from dataplane.background import spawn
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.jsonrpc import Message
from dataplane.protocol.methods import RUNS_TOOL
from toolway.backoff import Backoff
from toolway.identity import Caller
from toolway.v1.status_pb2 import ERROR_KIND_CUT_OFF, ERROR_KIND_PROTOCOL

log = logging.getLogger(__name__)

# Failures in a row after which a broken response is no longer resumed.
MAX_RESUME_FAILURES = 3
# The pause before a stream is resumed, unless the server names one.
RESUME_SECONDS = 0.25
# Some servers send a GET stream's head only with its first event, so a call waits for it this long at most.
STREAM_HEAD_SECONDS = 0.5


class StreamableConnection(Connection):
    stateful, movable, untied = False, True, False

    def __init__(self, owner: ConnectionOwner, route: Route, replica: str, outbound: OutboundClient) -> None:
        super().__init__(owner, route, replica)
        self._outbound, self._clock, self._url = outbound, outbound.clock, replica
        self._stream: asyncio.Task[None] | None = None
        self._stream_open = asyncio.Event()

    @property
    def cancels_by_message(self) -> bool:
        return not self.modern

    @property
    def hears_all(self) -> bool:
        return self._stream is not None and not self._stream.done()

    def attach(self, session_id: str, cookies: CookieJar) -> None:
        self.session_id, self.stateful, self.cookies = session_id, True, cookies

    def _headers(self, base: Mapping[str, str]) -> dict[str, str]:
        headers = dict(base)
        if self.greeting.revision:
            headers["MCP-Protocol-Version"] = self.greeting.revision
        if self.session_id:
            headers["Mcp-Session-Id"] = self.session_id
        return headers

    async def _exchange(self, call: PendingRequest, body: bytes, headers: Mapping[str, str]) -> Message:
        sent = self._headers(POST_HEADERS)
        if self.modern:
            sent["Mcp-Method"] = call.method
            sent |= headers
        exchange = call.exchange
        response = await self._outbound.send(
            "POST", self._url, sent, body, exchange.caller, exchange.headers, cookies=self.cookies
        )
        self.redact = response.redact
        if response.status >= 300:
            # Some servers answer 301 or 302 where they mean 303.
            response.after_write |= response.status < 303 and call.method in RUNS_TOOL
            raise await self._failure(response, call.id)
        if call.method in ("initialize", "server/discover"):
            self._url = response.url
            if not self.modern and (session_id := response.headers.get("mcp-session-id")):
                cookies = CookieJar()
                cookies.take(response.headers)
                self.attach(session_id, cookies)
        if is_stream(response):
            return await self._read_stream(call, response)
        try:
            reply = self.receive(
                response.redact(await response.read(call.deadline, call.exchange.memory)), call
            )
        except RpcError:
            reply = None
        if reply is None:
            raise BackendError(
                "The backend's reply is not an MCP answer to the request", sent=True, kind=ERROR_KIND_PROTOCOL
            )
        return reply

    async def _failure(self, response: BackendResponse, request_id: int | None = None) -> Exception:
        error = await read_failure(response, request_id, modern=self.modern, in_session=bool(self.session_id))
        if isinstance(error, SessionGone):
            self.lose(error)
        return error

    async def _read_stream(self, call: PendingRequest, response: BackendResponse) -> Message:
        events = Events()
        while True:
            with contextlib.suppress(Unreachable):
                if reply := await self._read_events(response, events, call):
                    return reply
            if self.modern or not events.last_id:
                raise Unreachable(
                    "The backend ended its response before the result", sent=True, kind=ERROR_KIND_CUT_OFF
                )
            response = await self._resume(events, call)

    async def _read_events(
        self, response: BackendResponse, events: Events, call: PendingRequest | None
    ) -> Message | None:
        events.restart()
        try:
            is_open, room = True, None
            while is_open:
                if events.size > SMALL_REPLY_BYTES and call and call.deadline and call.exchange.memory:
                    room = room or ReplyRoom(call.exchange.memory, call.deadline)
                    await room.fit(events.size)
                chunk = await response.chunk()
                is_open = bool(chunk)
                for event in events.feed(chunk) if is_open else events.finish():
                    with contextlib.suppress(RpcError):
                        if reply := self.receive(self.redacted(event.data, response), call):
                            return reply
                    if call and call.relay:
                        # This stream is the call's own, so a slow client slows the backend and loses nothing.
                        await call.relay
        except BaseException:
            response.close()
            raise
        finally:
            response.discard()
        return None

    async def _resume(self, events: Events, call: PendingRequest) -> BackendResponse:
        for _ in range(MAX_RESUME_FAILURES):
            await self._clock.sleep(RESUME_SECONDS if events.retry_seconds is None else events.retry_seconds)
            try:
                return await self._get(events, call.exchange.caller)
            except Unreachable:
                continue
            except Exception:
                break
        raise Unreachable(
            "The backend ended its response before the result, and did not resume it",
            sent=True,
            kind=ERROR_KIND_CUT_OFF,
        )

    async def _get(self, events: Events, caller: Caller | None, offered: bool = True) -> BackendResponse:
        headers = self._headers(EVENT_STREAM)
        if events.last_id:
            headers["Last-Event-ID"] = events.last_id
        response = await self._outbound.send("GET", self._url, headers, None, caller, cookies=self.cookies)
        if response.status in (400, 404) and not offered:
            # A web framework with no route for GET says so too, while the session lives.
            response.discard()
            raise TurnedAway(response.status)
        if response.status >= 300 or not is_stream(response):
            raise await self._failure(response)
        return response

    async def send(self, body: bytes, caller: Caller | None) -> None:
        response = await self._outbound.send(
            "POST", self._url, self._headers(POST_HEADERS), body, caller, cookies=self.cookies
        )
        if response.status >= 300:
            raise await self._failure(response)
        response.discard()

    async def hear_all(self) -> None:
        if self._stream is None and not self.modern and not self.ended.is_set():
            self._stream = spawn(self._keep_stream())
            self._clock.call_later(STREAM_HEAD_SECONDS, self._stream_open.set)
        if self._stream:
            await self._stream_open.wait()

    async def _keep_stream(self) -> None:
        events, backoff, was_open = Events(), Backoff(self._clock.now), False
        while True:
            try:
                response = await self._get(events, self.owner.caller, was_open)
                was_open = True
                self._stream_open.set()
                await self._read_events(response, events, None)
            except TurnedAway as refusal:
                # 409 says that the session's former worker still holds the stream.
                if refusal.status != 409 and not events.last_id:
                    return
                events.last_id = ""
            except Exception as error:
                log.debug("A backend's GET stream failed: %r", error)
            finally:
                self._stream_open.set()
            await self._clock.sleep(max(backoff.fail(), events.retry_seconds or 0))

    async def release(self, *, end_state: bool) -> None:
        if self._stream:
            self._stream.cancel()
        if end_state and self.session_id:
            await best_effort(self._delete())

    async def _delete(self) -> None:
        headers, caller = self._headers({}), self.owner.caller
        (
            await self._outbound.send("DELETE", self._url, headers, None, caller, cookies=self.cookies)
        ).discard()
