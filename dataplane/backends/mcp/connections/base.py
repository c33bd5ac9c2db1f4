"""One conversation with one MCP server: what is the same on every transport.

A transport sends bytes and feeds `receive`. This keeps the calls in flight, answers pings, puts
questions to the right caller, and tells the server of a cancellation.
"""

import abc
import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any, Protocol

from msgspec import Raw

from dataplane.backends.mcp.connections import damaged
from dataplane.backends.mcp.connections.nameless import NamelessReplies
from dataplane.backends.mcp.connections.negotiation import (
    Greeting,
    Route,
    greeting_of,
    initialize_params,
    stamped,
    takes_questions,
)
from dataplane.backends.mcp.connections.pending import Kind, OwnExchange, PendingRequest, sort
from dataplane.backends.mcp.connections.question import PendingQuestion
from dataplane.backends.transport.cookies import CookieJar
from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.errors import TurnedAway, Unreachable
from dataplane.backends.transport.http import NO_HEADERS, BackendResponse
from dataplane.backends.transport.room import COPIES, SMALL_REPLY_BYTES
from dataplane.background import spawn
from dataplane.errors import UNSUPPORTED_VERSION, BackendError, Overloaded, Refused, RpcError
from dataplane.fairness.memory import Hold
from dataplane.protocol import jsonrpc
from dataplane.protocol.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.jsonrpc import Message, RequestId, read
from dataplane.protocol.notifications import ACKNOWLEDGED, CANCELLED
from dataplane.protocol.revisions import MODERN
from toolway.identity import Caller

log = logging.getLogger(__name__)

# How long a message that nobody waits for (a cancellation, an answer, a DELETE) may hold a connection.
BEST_EFFORT_SECONDS = 10.0
# Protects memory from a server that asks without waiting for answers. A further question fails its call.
MAX_OPEN_QUESTIONS = 256

POST_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
EVENT_STREAM = {"Accept": "text/event-stream"}
_CHANGES = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}


class ConnectionOwner(Protocol):
    """The session that a connection serves."""

    # Whose credential goes with messages that belong to no call. None for discovery.
    caller: Caller | None
    client: ClientProfile
    # Whether different callers use it.
    is_shared: bool

    def heard(self, method: str, params: Params) -> None: ...

    async def ask(self, method: str, params: Params) -> Any: ...

    def lost(self, connection: "Connection") -> None:
        """The server has ended the conversation."""


class Connection(abc.ABC):
    # Whether the server keeps state for this conversation, and whether another worker could carry it on.
    stateful, movable = True, False
    # Whether questions arrive where nothing says which call they belong to.
    untied = True
    # Whether headers can go with a request.
    has_headers = True
    session_id = ""
    # Only a conversation with a session keeps cookies, since strangers may share any other.
    cookies: CookieJar | None = None

    def __init__(self, owner: ConnectionOwner, route: Route, replica: str) -> None:
        self.owner, self.route, self.replica = owner, route, replica
        self.modern = route is Route.MODERN
        self.greeting = Greeting(MODERN if self.modern else "", {}, {}, "")
        self.log_level: str | None = None
        # Takes out the secrets that the server was last given.
        self.redact: Callable[[bytes], bytes] = bytes
        self.calls: dict[Any, PendingRequest] = {}
        self.ended = asyncio.Event()
        self._unfinished: Hold | None = None
        self._nameless = NamelessReplies(self.calls, self._probe)
        self._questions: dict[Any, asyncio.Task[None]] = {}

    @abc.abstractmethod
    async def _exchange(self, call: PendingRequest, body: bytes, headers: Mapping[str, str]) -> Message:
        """Send a request and wait for its reply."""

    @abc.abstractmethod
    async def send(self, body: bytes, caller: Caller | None) -> None:
        """Send a notification or a reply."""

    @abc.abstractmethod
    async def release(self, *, end_state: bool) -> None:
        """Free what the transport holds."""

    async def hear_all(self) -> None:  # noqa: B027
        """Make sure that messages which belong to no request can arrive."""

    @property
    def cancels_by_message(self) -> bool:
        return True

    @property
    def hears_all(self) -> bool:
        return True

    async def greet(self, pinned: str, revision: str) -> None:
        """`revision` is the one that a legacy server is asked for."""
        own = OwnExchange(self.owner.caller, self.owner.client)
        if self.modern:
            self.greeting = greeting_of(self.route, await self._discover(own), pinned)
            return
        result = await self.request("initialize", initialize_params(self.owner.client, revision), own)
        self.greeting = greeting_of(self.route, result, pinned)
        await self.send(jsonrpc.notification("notifications/initialized"), own.caller)

    async def _discover(self, own: OwnExchange) -> Raw:
        try:
            return await self.request("server/discover", {}, own)
        except (RpcError, TurnedAway) as refusal:
            error = refusal.error if isinstance(refusal, TurnedAway) else refusal
            if not (error and error.code == UNSUPPORTED_VERSION):
                raise
            if MODERN not in read(error.data or {}, dict[str, list[str] | str]).get("supported", ()):
                raise
        # The specification has a client ask again with a version from the server's list.
        return await self.request("server/discover", {}, own)

    async def request(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        deadline: Deadline | None = None,
        headers: Mapping[str, str] = NO_HEADERS,
    ) -> Raw:
        call = PendingRequest(method, exchange, deadline)
        if self.modern or exchange.wants_progress or "traceparent" in exchange.headers:
            params = stamped(params, exchange, self.modern, call.id)
        self.calls[call.id], given_up = call, False
        try:
            message = await self._exchange(call, jsonrpc.request(call.id, method, params), headers)
        except BaseException as error:
            if call.relay:
                call.relay.cancel()
            if given_up := isinstance(error, asyncio.CancelledError):
                self._cancel(call)
            raise
        finally:
            del self.calls[call.id]
            if call.reply:
                self._nameless.ended(call, given_up=given_up)
            for call_ended in call.questions:
                call_ended()
        if call.relay:
            await call.relay
        if message.error:
            raise message.error.exception()
        return message.result

    def _cancel(self, call: PendingRequest) -> None:
        if self.cancels_by_message and call.method not in ("initialize", "server/discover"):
            params = {"requestId": call.id, "reason": "The caller cancelled, or the time ran out"}
            spawn(self._tell(jsonrpc.notification(CANCELLED, params), call.exchange.caller))

    async def _probe(self, notifications: int) -> None:
        """A server must ignore the cancellation of a request that it never got."""
        for _ in range(notifications):
            await self._tell(jsonrpc.notification(CANCELLED, {"requestId": 0}), self.owner.caller)
        with contextlib.suppress(RpcError, BackendError, Overloaded, Refused):
            await self.request("ping", {}, OwnExchange(self.owner.caller, self.owner.client))

    async def _tell(self, body: bytes, caller: Caller | None) -> None:
        if not self.ended.is_set():
            await best_effort(self.send(body, caller))

    async def listen(self, uris: Collection[str], own: OwnExchange) -> None:
        """Feed the owner with change events until that ends. `own.notified` is set once they flow."""
        if self.modern:
            wanted = {**_CHANGES, "resourceSubscriptions": sorted(uris)} if uris else _CHANGES
            await self.request("subscriptions/listen", {"notifications": wanted}, own)
        else:
            await self.hear_all()
            own.notified.set()
            await self.ended.wait()

    def receive(self, data: bytes | Raw, carrier: PendingRequest | None = None) -> Message | None:
        """Act on a message or a batch, and give back the reply to `carrier`. Raises RpcError for junk."""
        try:
            message = jsonrpc.parse(data)
        except RpcError:
            if (repaired := damaged.salvaged(bytes(data))) is None:
                self._fail_unreadable(bytes(data), carrier)
                raise
            message = repaired
        if isinstance(message, list):
            return self._receive_batch(message, carrier)
        if carrier and message.id == carrier.id and not message.method:
            return message
        kind, call, params = sort(message, self.calls, carrier)
        if kind is Kind.REPLY and call:
            if call is carrier:
                return message
            if call.reply and not call.reply.done():
                call.reply.set_result(message)
        elif kind is Kind.NAMELESS:
            self._nameless.take(message, after_notification=bool(self.greeting.revision))
        elif kind is Kind.PROGRESS and call:
            if call.deadline:
                call.deadline.extend()
            call.tell(message.method, params)
        elif kind is Kind.NOTICE:
            # In a shared session, a log message that names no call may be about a stranger's.
            own = call and (carrier or message.method == ACKNOWLEDGED or not self.owner.is_shared)
            (call.tell if call and own else self.owner.heard)(message.method, params)
        elif kind is Kind.CANCEL:
            if question := self._questions.get(read(params.get("requestId"), Any)):
                question.cancel()
            elif self.modern and call:
                call.fail(BackendError("The backend cancelled the request", sent=True))
        elif kind in (Kind.PING, Kind.QUESTION):
            if len(self._questions) < MAX_OPEN_QUESTIONS:
                self._take_question(message, params, call, tied=carrier is not None)
            elif call:
                asks = f"The backend asks more than {MAX_OPEN_QUESTIONS} questions at once"
                if call is carrier:
                    raise BackendError(asks, sent=True)
                call.fail(BackendError(asks, sent=True))
        return None

    def _receive_batch(self, members: list[Raw], carrier: PendingRequest | None) -> Message | None:
        """One bad member costs no other its reply."""
        reply = None
        for member in members:
            if bytes(member)[:1] == b"{":
                with contextlib.suppress(RpcError):
                    reply = self.receive(member, None if reply else carrier) or reply
        return reply

    def _fail_unreadable(self, data: bytes, carrier: PendingRequest | None) -> None:
        call = damaged.call_named_by(data, self.calls)
        if call and call is not carrier:
            asyncio.get_running_loop().call_later(damaged.GRACE_SECONDS, call.fail, damaged.unreadable())
        elif call or damaged.is_reply(data, any_id=carrier is not None):
            if carrier:
                raise damaged.unreadable()
            self._nameless.take(None)

    def _take_question(
        self, message: Message, params: Params, call: PendingRequest | None, tied: bool
    ) -> None:
        request_id = message.id
        assert isinstance(request_id, str | int)
        # A child may log the messages that it reads and writes to its standard output.
        if request_id in self._questions or request_id in self.calls:
            return
        # Strangers may share a session that offers no capability, and any of them may have caused it.
        if not (tied or takes_questions(self.owner.client)):
            call = None
        self.untied |= call is not None and not tied
        question = PendingQuestion(message.method, params, self.calls, call, tied)
        task = self._questions[request_id] = spawn(self._answer(request_id, question))
        task.add_done_callback(lambda _: self._questions.pop(request_id, None))
        task.add_done_callback(lambda _: question.withdraw())

    async def _answer(self, request_id: RequestId, question: PendingQuestion) -> None:
        answer = await question.answer(self.owner.ask)
        if isinstance(answer, RpcError):
            body = jsonrpc.failure(request_id, answer)
        else:
            body = jsonrpc.success(
                request_id, answer if isinstance(answer, bytes) else jsonrpc.encode(answer)
            )
        await self._tell(body, question.call.exchange.caller if question.call else self.owner.caller)

    def redacted(self, data: bytes, response: BackendResponse) -> bytes:
        """A stream may outlast the token that opened it, and quote the one that the session has now."""
        data = response.redact(data)
        return data if self.redact == response.redact else self.redact(data)

    def count_unfinished(self, size: int) -> Coroutine[Any, Any, None] | None:
        """Count the message that is arriving on a channel which calls share. Gives the wait for room, if any.

        Which call it answers is not known yet, so it counts for the caller of the oldest.
        """
        if size <= SMALL_REPLY_BYTES or self.ended.is_set():
            if self._unfinished:
                self._unfinished.release()
                self._unfinished = None
            return None
        if self._unfinished is None:
            memory = next(
                (call.exchange.memory for call in self.calls.values() if call.exchange.memory), None
            )
            if memory is None:
                return None
            self._unfinished = memory.another()
        hold = self._unfinished
        more = COPIES * size - hold.size
        # Waiting would hold up the other callers of a shared session too.
        if more <= 0 or self.owner.is_shared:
            hold.resize(COPIES * size)
        elif not hold.take(more):
            return self._wait_for_room(hold, more)
        return None

    async def _wait_for_room(self, hold: Hold, size: int) -> None:
        with contextlib.ExitStack() as pauses:
            for call in self.calls.values():
                if call.deadline:
                    pauses.enter_context(call.deadline.paused())
            if hold is self._unfinished:
                await hold.wait_for(size)

    def fail_calls(self, error: Exception) -> None:
        for call in self.calls.values():
            call.fail(error)

    def lose(self, error: BackendError) -> None:
        """The server has ended the conversation."""
        if not self.ended.is_set():
            self.owner.lost(self)
            # The request that showed the loss may not have been sent, but those that wait for a reply were.
            self._end(error if error.sent else Unreachable(str(error), sent=True, kind=error.kind))
            spawn(self.release(end_state=False))

    async def close(self, *, end_state: bool = True) -> None:
        if not self.ended.is_set():
            self._end(BackendError("The backend's session was closed during the call", sent=True))
            await self.release(end_state=end_state)

    def _end(self, error: BackendError) -> None:
        self.ended.set()
        self.count_unfinished(0)
        self.fail_calls(error)
        for task in self._questions.values():
            task.cancel()


async def best_effort(work: Coroutine[Any, Any, Any]) -> None:
    """Run something whose failure nobody could act on."""
    try:
        async with asyncio.timeout(BEST_EFFORT_SECONDS):
            await work
    except Exception as error:
        log.debug("A message to a backend was not delivered: %r", error)
