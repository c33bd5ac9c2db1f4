"""Streamable HTTP, for clients of both eras on one URL."""

from msgspec import Raw

from dataplane.calls.call import Call
from dataplane.errors import INVALID_REQUEST, RpcError
from dataplane.front import legacy
from dataplane.gateway import Gateway
from dataplane.http.asgi import HttpError, Request, Response
from dataplane.methods.dispatch import dispatch
from dataplane.methods.lifecycle import initialize_result
from dataplane.methods.subscriptions import stream_session
from dataplane.protocol import revisions
from dataplane.protocol.envelope import Envelope, legacy_profile, log_level_of, modern_profile, unwrap
from dataplane.protocol.events import KEEP_ALIVE
from dataplane.protocol.jsonrpc import Message, parse, success
from dataplane.protocol.notifications import CANCELLED
from dataplane.routing.view import View
from dataplane.sessions.feed import Stream
from dataplane.sessions.session import Session

_SESSION = b"mcp-session-id"
_VERSION = b"mcp-protocol-version"
_LEGACY_VERSIONS = {None, *(revision.encode() for revision in revisions.LEGACY)}
_MODERN_VERSION = revisions.MODERN.encode()
_ALLOW = [(b"allow", b"GET, POST, DELETE")]


async def serve(gateway: Gateway, view: View, request: Request, response: Response) -> None:
    accept = request.headers.get(b"accept", b"*/*")
    response.may_stream = b"text/event-stream" in accept or b"*/*" in accept
    if request.method == "POST":
        return await _post(gateway, view, request, response)
    if request.method not in ("GET", "DELETE") or _SESSION not in request.headers:
        raise HttpError(405, "Send MCP requests by POST. The HTTP+SSE transport is at /sse.", _ALLOW)
    session = await _session(gateway, view, request)
    if request.method == "DELETE":
        # A binding has no handle after a takeover or a change of config, and its session must end too.
        for name in session.state.bindings.keys() & view.config.mounts.keys():
            session.handle(view.config.mounts[name].upstream)
        await gateway.table.close(session)
        return await response.whole(200, headers=())
    if not response.may_stream:
        raise HttpError(406, "A GET needs Accept: text/event-stream")
    stream = Stream(response)
    stream.push(KEEP_ALIVE)
    await stream_session(gateway, session, view, stream)
    return await response.finish(None)


async def _session(gateway: Gateway, view: View, request: Request) -> Session:
    if request.headers.get(_VERSION) not in _LEGACY_VERSIONS:
        raise HttpError(400, f"A session's MCP-Protocol-Version must be one of {', '.join(revisions.LEGACY)}")
    ticket = gateway.directory.ticket(request.headers[_SESSION], view)
    return await gateway.directory.legacy(ticket, view.caller, request)


async def _post(gateway: Gateway, view: View, request: Request, response: Response) -> None:
    message = parse(request.body)
    headers = request.headers
    modern = headers.get(_VERSION) == _MODERN_VERSION
    if _SESSION not in headers or modern or (isinstance(message, Message) and message.method == "initialize"):
        return await _without_session(gateway, view, request, message, response)
    if isinstance(message, list):
        return await _batch(gateway, view, request, message, response)
    if legacy.is_request(message):
        return await legacy.take(
            gateway, await _session(gateway, view, request), view, request, message, response
        )
    ticket = gateway.directory.ticket(headers[_SESSION], view)
    if message.method == CANCELLED and gateway.directory.leaving:
        legacy.cancel_left_behind(gateway, ticket.id, message)
    elif message.method or not legacy.route_answer(gateway, ticket.id, message, request):
        session = await _session(gateway, view, request)
        if message.method == CANCELLED:
            legacy.pass_on_cancellation(gateway, session, message, request)
        legacy.note(gateway, session, message)
    return await response.whole(202, headers=())


async def _batch(
    gateway: Gateway, view: View, request: Request, members: list[Raw], response: Response
) -> None:
    session = await _session(gateway, view, request)
    legacy.check_batch(session, members)
    replies = await legacy.take_batch(gateway, session, view, request, members, response)
    if response.streaming:
        for reply in replies:
            await response.emit(reply)
        await response.finish(None)
    elif replies:
        await response.finish(b"[%b]" % b",".join(replies))
    else:
        await response.whole(202, headers=())


async def _without_session(
    gateway: Gateway, view: View, request: Request, message: Message | list[Raw], response: Response
) -> None:
    """A modern request, or the start of a legacy session."""
    claims_legacy = request.headers.get(_VERSION) in _LEGACY_VERSIONS
    needs_session = "This request needs the Mcp-Session-Id that `initialize` gave"
    if isinstance(message, list):
        raise HttpError(400, needs_session if claims_legacy else f"MCP {revisions.MODERN} has no batches")
    if not legacy.is_request(message):
        if claims_legacy:
            raise HttpError(400, needs_session)
        return await response.whole(202, headers=())
    request_id = message.id
    if not isinstance(request_id, str | int):
        raise HttpError(400, "A request's id must be a string or an integer")
    try:
        envelope = unwrap(message)
        if envelope.version is None and message.method == "initialize":
            return await _initialize(gateway, view, request_id, envelope, response)
        if envelope.version is None and claims_legacy:
            raise RpcError(INVALID_REQUEST, needs_session)
        client = modern_profile(message.method, envelope, request.headers)
        level = None if envelope.log_level is None else log_level_of(envelope.log_level)
    except RpcError as error:
        raise HttpError(400, error, request_id=request_id) from None
    call = Call(
        request_id, message.method, envelope, request, response, view, client, gateway.parking, None, level
    )
    # In this era, hanging up is how a client cancels.
    gateway.disconnects.watch(response, call.stop)
    try:
        return await dispatch(gateway, call)
    finally:
        gateway.disconnects.forget(response)


async def _initialize(
    gateway: Gateway, view: View, request_id: str | int, envelope: Envelope, response: Response
) -> None:
    client = legacy_profile(envelope.params)
    _, session_id = gateway.directory.open(view, client)
    response.headers += ((_SESSION, session_id.encode()),)
    await response.finish(success(request_id, initialize_result(view, client.revision)))
