"""Runs one request: picks its handler, fits what comes of it to the client, records it, and replies."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from itertools import chain

from dataplane.calls.call import Call
from dataplane.calls.channel import Channel
from dataplane.calls.failures import explain_failure
from dataplane.calls.record import Outcome, Recorder, Reply
from dataplane.calls.request_state import open_state
from dataplane.calls.tracing import Trace, is_traced, take_parent
from dataplane.errors import METHOD_NOT_FOUND, RpcError
from dataplane.http.asgi import HttpError, Response
from dataplane.http.oauth_resource import OAuthResource
from dataplane.peers import Elsewhere
from dataplane.pipeline.admission import LacksScope
from dataplane.protocol.jsonrpc import Json, RequestId, failure, success
from dataplane.protocol.methods import ENDLESS, METHODS, RUNS_TOOL
from dataplane.protocol.pieces import SUCCEEDED, JsonReply
from dataplane.protocol.results import Result, fit, fit_error, shape_of, text_result
from dataplane.questions.modern import ModernQuestions

# A larger `JsonReply` is written out while it is sent, and never lies in memory whole.
MAX_JOINED_BYTES = 4 << 20

Handler = Callable[[Call], Awaitable[Result]]


class Dispatcher:
    """`handlers` has one for each of `METHODS`. `calls` holds the calls that are running."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        calls: set[Call],
        recorder: Recorder,
        questions: ModernQuestions,
        base_url: str,
    ) -> None:
        self._legacy = {name: handlers[name] for name, method in METHODS.items() if method.legacy}
        self._modern = {name: handlers[name] for name, method in METHODS.items() if method.modern}
        self._calls, self._recorder, self._questions, self._base_url = calls, recorder, questions, base_url

    async def dispatch(self, call: Call) -> None:
        """Ends the call's outlet, unless it raises `Elsewhere` or `HttpError` before anything was sent."""
        task = call.task = asyncio.current_task()
        assert task and call.channel
        method, record, request_id = call.method, call.record, call.channel.id
        handler = (self._modern if call.channel.modern else self._legacy).get(method)
        key = request_id if call.session else id(call)
        reply: Reply | None = None
        # A request that moves is recorded by the worker that serves it, and a retry by the parked call.
        is_own = True
        record.request, record.client = call.request, call.client
        if handler:
            record.method = method
        if method not in ENDLESS:
            self._calls.add(call)
        if call.session:
            call.session.calls[key], record.session = call, call.session.id
            call.view.handles = call.session.handles
        try:
            try:
                if is_traced(call.params, call.request.headers):
                    record.trace = _trace(call, request_id)
                if handler is None:
                    raise RpcError(METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
                if "requestState" in call.params:
                    call.state = open_state(call.view, method, call.params)
                if call.state and call.state.worker:
                    is_own = False
                    await self._questions.resume(call, call.state)
                else:
                    body = (result := await handler(call)).body
                    is_large = isinstance(body, JsonReply) and len(body) > MAX_JOINED_BYTES
                    reply = body if is_large else _fitted(call, result)
            except (Elsewhere, HttpError):
                is_own = False
                raise
            except Exception as error:
                reply = self._failed(call, error)
            if call.backlog is not None:
                await self._questions.wait_for_retry(call)
        except asyncio.CancelledError:
            record.outcome = Outcome.CANCELLED
            if not call.stopped:
                raise
            task.uncancel()
            reply = call.stop_error
            # The lines after the first may quote arguments.
            record.reason = reply.message.partition("\n")[0] if reply else ""
        finally:
            call.task = None
            self._calls.discard(call)
            if call.session and call.session.calls.get(key) is call:
                del call.session.calls[key]
            if is_own:
                self._recorder.write(record, reply)
        try:
            if (channel := call.channel) is None:
                pass
            elif isinstance(reply, RpcError):
                fitted, status = fit_error(reply, call.client.revision)
                await channel.outlet.finish(failure(channel.id, fitted), status)
            elif isinstance(reply, JsonReply):
                await _finish_in_pieces(call, channel, reply)
            else:
                await channel.outlet.finish(None if reply is None else success(channel.id, reply))
        finally:
            if call.backlog is not None:
                self._questions.forget(call)

    def _failed(self, call: Call, cause: Exception) -> Json | RpcError:
        """A tool call that failed is a result, so that the model reads why. Anything else is an error."""
        error, channel, request = explain_failure(call.record, cause), call.channel, call.request
        if isinstance(cause, LacksScope) and channel and _is_unsent(channel.outlet):
            resource = OAuthResource(call.view.config.snapshot, self._base_url)
            challenge = resource.insufficient_scope(request, call.view.caller.issuer, cause.scopes)
            raise HttpError(403, error.message, [(b"www-authenticate", challenge.encode())], channel.id)
        if call.method in RUNS_TOOL and error is not cause:
            return _fitted(call, Result(text_result(error.message, failed=True, meta=error.data)))
        return error


def _is_unsent(outlet: object) -> bool:
    return isinstance(outlet, Response) and not outlet.streaming


def _fitted(call: Call, result: Result) -> Json:
    """The one place where a result is fitted to the client's revision."""
    shape = result.shape or shape_of(result.body)
    if shape.is_error:
        call.record.fail(Outcome.ERROR)
    return fit(result.json, shape, call.method, call.client.revision, result.rename)


async def _finish_in_pieces(call: Call, channel: Channel, reply: JsonReply) -> None:
    pieces = reply.pieces(_fitted(call, Result(SUCCEEDED)))
    if not isinstance(channel.outlet, Response) or channel.outlet.streaming:
        return await channel.outlet.finish(success(channel.id, b"".join(pieces)))
    envelope = success(channel.id, b"")
    return await channel.outlet.in_pieces(chain([envelope[:-1]], pieces, [envelope[-1:]]))


def _trace(call: Call, request_id: RequestId) -> Trace:
    attributes = {
        "mcp.protocol.version": call.client.revision,
        "jsonrpc.request.id": str(request_id)[:100],
        "enduser.id": call.view.caller.subject,
    }
    if call.session:
        attributes["mcp.session.id"] = call.session.id
    return Trace(call.record.method, take_parent(call.params, call.request.headers), attributes)
