"""Streamable HTTP, for clients of both eras on one URL."""

from collections.abc import Awaitable

from msgspec import Raw

from dataplane.calls.call import Call
from dataplane.calls.channel import Channel
from dataplane.calls.record import Record
from dataplane.errors import INVALID_REQUEST, RpcError
from dataplane.front.legacy import LegacyMessages, check_batch, is_request
from dataplane.http.asgi import KEEP_ALIVE, HttpError, Request, Response
from dataplane.http.disconnects import Disconnects
from dataplane.methods.dispatch import Dispatcher
from dataplane.methods.lifecycle import initialize_result
from dataplane.methods.subscriptions import Subscriptions
from dataplane.protocol import revisions
from dataplane.protocol.envelope import Envelope, legacy_profile, log_level_of, modern_profile, unwrap
from dataplane.protocol.jsonrpc import Message, parse, success
from dataplane.protocol.notifications import CANCELLED
from dataplane.questions.modern import ModernQuestions
from dataplane.routing.view import View
from dataplane.sessions.directory import Directory
from dataplane.sessions.feed import Stream
from dataplane.sessions.session import Session

_SESSION = b"mcp-session-id"
_VERSION = b"mcp-protocol-version"
_LEGACY_VERSIONS = {None, *(revision.encode() for revision in revisions.LEGACY)}
_MODERN_VERSION = revisions.MODERN.encode()
_ALLOW = [(b"allow", b"GET, POST, DELETE")]


class StreamableHttp:
    def __init__(
        self,
        dispatcher: Dispatcher,
        legacy: LegacyMessages,
        questions: ModernQuestions,
        directory: Directory,
        subscriptions: Subscriptions,
        disconnects: Disconnects,
    ) -> None:
        self._dispatch, self._legacy, self._questions = dispatcher.dispatch, legacy, questions
        self._directory, self._subscriptions, self._disconnects = directory, subscriptions, disconnects

    def serve(self, view: View, request: Request, response: Response) -> Awaitable[None]:
        accept = request.headers.get(b"accept", b"*/*")
        response.may_stream = b"text/event-stream" in accept or b"*/*" in accept
        return (self._post if request.method == "POST" else self._get_or_delete)(view, request, response)

    async def _get_or_delete(self, view: View, request: Request, response: Response) -> None:
        if request.method not in ("GET", "DELETE") or _SESSION not in request.headers:
            raise HttpError(405, "Send MCP requests by POST. The HTTP+SSE transport is at /sse.", _ALLOW)
        session = await self._session(view, request)
        if request.method == "DELETE":
            # A binding has no handle after a takeover or a change of config, and its session must end too.
            for name in session.state.bindings.keys() & view.config.mounts.keys():
                session.handle(view.config.mounts[name].upstream)
            await self._directory.table.close(session)
            return await response.whole(200, headers=())
        if not response.may_stream:
            raise HttpError(406, "A GET needs Accept: text/event-stream")
        stream = Stream(response)
        stream.push(KEEP_ALIVE)
        await self._subscriptions.stream_session(session, view, stream)
        return await response.finish(None)

    def _session(self, view: View, request: Request) -> Awaitable[Session]:
        if request.headers.get(_VERSION) not in _LEGACY_VERSIONS:
            raise HttpError(
                400, f"A session's MCP-Protocol-Version must be one of {', '.join(revisions.LEGACY)}"
            )
        ticket = self._directory.ticket(request.headers[_SESSION], view)
        return self._directory.legacy(ticket, view.caller, request)

    def _post(self, view: View, request: Request, response: Response) -> Awaitable[None]:
        message = parse(request.body)
        headers = request.headers
        modern = headers.get(_VERSION) == _MODERN_VERSION
        if (
            _SESSION not in headers
            or modern
            or (isinstance(message, Message) and message.method == "initialize")
        ):
            return self._without_session(view, request, message, response)
        if isinstance(message, list):
            return self._batch(view, request, message, response)
        return (self._request if is_request(message) else self._note)(view, request, message, response)

    async def _request(self, view: View, request: Request, message: Message, response: Response) -> None:
        await self._legacy.run_request(await self._session(view, request), view, request, message, response)

    async def _note(self, view: View, request: Request, message: Message, response: Response) -> None:
        """A notification, or a reply to a question."""
        ticket = self._directory.ticket(request.headers[_SESSION], view)
        if message.method == CANCELLED and self._directory.leaving:
            self._legacy.cancel_left_behind(ticket.id, message)
        elif message.method or not self._legacy.route_answer(ticket.id, message, request):
            session = await self._session(view, request)
            if message.method == CANCELLED:
                self._legacy.pass_on_cancellation(session, message, request)
            self._legacy.note(session, message)
        return await response.whole(202, headers=())

    async def _batch(self, view: View, request: Request, members: list[Raw], response: Response) -> None:
        session = await self._session(view, request)
        check_batch(session, members)
        replies = await self._legacy.run_batch(session, view, request, members, response)
        if response.streaming:
            for reply in replies:
                await response.emit(reply)
            await response.finish(None)
        elif replies:
            await response.finish(b"[%b]" % b",".join(replies))
        else:
            await response.whole(202, headers=())

    async def _without_session(
        self, view: View, request: Request, message: Message | list[Raw], response: Response
    ) -> None:
        """A modern request, or the start of a legacy session."""
        claims_legacy = request.headers.get(_VERSION) in _LEGACY_VERSIONS
        needs_session = "This request needs the Mcp-Session-Id that `initialize` gave"
        if isinstance(message, list):
            raise HttpError(400, needs_session if claims_legacy else f"MCP {revisions.MODERN} has no batches")
        if not is_request(message):
            if claims_legacy:
                raise HttpError(400, needs_session)
            return await response.whole(202, headers=())
        request_id = message.id
        if not isinstance(request_id, str | int):
            raise HttpError(400, "A request's id must be a string or an integer")
        try:
            envelope = unwrap(message)
            if envelope.version is None and message.method == "initialize":
                return await self._initialize(view, request_id, envelope, response)
            if envelope.version is None and claims_legacy:
                raise RpcError(INVALID_REQUEST, needs_session)
            client = modern_profile(message.method, envelope, request.headers)
            level = None if envelope.log_level is None else log_level_of(envelope.log_level)
        except RpcError as error:
            raise HttpError(400, error, request_id=request_id) from None
        channel = Channel(request_id, response, True, envelope.progress_token, level)
        record = Record(view.caller)
        call = Call(message.method, envelope.params, request, view, client, self._questions, channel, record)
        # In this era, hanging up is how a client cancels.
        self._disconnects.watch(response, call.stop)
        try:
            return await self._dispatch(call)
        finally:
            self._disconnects.forget(response)

    async def _initialize(
        self, view: View, request_id: str | int, envelope: Envelope, response: Response
    ) -> None:
        client = legacy_profile(envelope.params)
        _, session_id = self._directory.open(view, client)
        response.headers += ((_SESSION, session_id.encode()),)
        await response.finish(success(request_id, initialize_result(view, client.revision)))
