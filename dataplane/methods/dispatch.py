"""Runs one request: picks its method, turns what comes of it into a reply, and records it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import perf_counter

from dataplane import errors
from dataplane.builtins.meta_tools import META_TOOLS
from dataplane.calls.call import Call
from dataplane.calls.tracing import Trace, is_traced
from dataplane.errors import BackendError, Overloaded, Refused, RpcError
from dataplane.gateway import Gateway
from dataplane.http.asgi import HttpError, Response
from dataplane.http.oauth_resource import OAuthResource
from dataplane.methods import lifecycle, listing, prompts, resources, subscriptions
from dataplane.pipeline.admission import LacksScope
from dataplane.pipeline.tools import find_tool, invoke
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import Json, failure, success
from dataplane.protocol.results import fit_error, text_result
from dataplane.questions.modern import LOST
from dataplane.questions.state import open_state
from dataplane.sessions.directory import Elsewhere
from toolway.telemetry.metrics import durations

log = logging.getLogger(__name__)

RETRY_AFTER_KEY = "dev.toolway/retryAfterSeconds"
_DURATIONS = durations(
    "mcp.server.operation.duration",
    "From a request's arrival to its reply.",
    "mcp.method.name",
    "toolway.backend",
    "toolway.outcome",
)

Method = Callable[[Gateway, Call], Awaitable[Json]]


async def _call_tool(gateway: Gateway, call: Call) -> Json:
    name = call.name = text_param(call.params, "name")
    arguments = call.params.get("arguments")
    tool = call.view.tool(name)
    if tool is None:
        if name in META_TOOLS and not call.view.mount:
            return await META_TOOLS[name](gateway, call, arguments)
        if (tool := await find_tool(call, name)) is None:
            call.outcome = "unknown"
            raise RpcError(errors.INVALID_PARAMS, f"Unknown tool: {name}")
    return await invoke(gateway, call, tool, arguments, direct=True)


_BOTH_ERAS: dict[str, Method] = {
    "tools/call": _call_tool,
    "tools/list": listing.list_tools,
    "prompts/list": prompts.list_prompts,
    "prompts/get": prompts.get_prompt,
    "completion/complete": prompts.complete,
    "resources/list": resources.list_resources,
    "resources/templates/list": resources.list_resources,
    "resources/read": resources.read_resource,
}
_LEGACY = _BOTH_ERAS | {
    "ping": lifecycle.ping,
    "logging/setLevel": lifecycle.set_log_level,
    "resources/subscribe": subscriptions.subscribe,
    "resources/unsubscribe": subscriptions.unsubscribe,
}
_MODERN = _BOTH_ERAS | {"server/discover": lifecycle.discover, "subscriptions/listen": subscriptions.listen}


async def dispatch(gateway: Gateway, call: Call) -> None:
    """Ends the call's outlet, unless it raises `Elsewhere` or `HttpError` before anything was sent."""
    task = call.task = asyncio.current_task()
    assert task
    started, key = perf_counter(), call.id if call.session else id(call)
    outcome: Json | RpcError | None = None
    method = (_MODERN if call.modern else _LEGACY).get(call.method)
    known_as = call.method if method else "_OTHER"
    gateway.calls.add(call)
    if call.session:
        call.session.calls[key] = call
    try:
        try:
            if is_traced(call):
                call.trace = Trace(call, known_as)
            if method is None:
                raise RpcError(errors.METHOD_NOT_FOUND, f"Method not found: {call.method[:100]}")
            if "requestState" in call.params and (state := open_state(call)) and state.worker:
                method, known_as = _resume, ""
            outcome = await method(gateway, call)
        except (Elsewhere, HttpError):
            # The worker that serves it records it, as a parked call does for its retries.
            known_as = ""
            raise
        except Exception as fault:
            outcome = _outcome_of(gateway, call, fault)
        if call.parked:
            await call.parked.attached.wait()
    except asyncio.CancelledError:
        call.outcome = "cancelled"
        if not call.stopped:
            raise
        task.uncancel()
        outcome = call.stopped if isinstance(call.stopped, RpcError) else None
    finally:
        call.task = None
        gateway.calls.discard(call)
        if call.session and call.session.calls.get(key) is call:
            del call.session.calls[key]
        if known_as:
            _record(gateway, call, known_as, perf_counter() - started, outcome)
    try:
        if call.outlet is None:
            pass
        elif isinstance(outcome, RpcError):
            error, status = fit_error(outcome, call.client.revision)
            await call.outlet.finish(failure(call.id, error), status)
        else:
            await call.outlet.finish(None if outcome is None else success(call.id, outcome))
    finally:
        if call.parked:
            gateway.parking.forget(call.parked)


async def _resume(gateway: Gateway, retry: Call) -> Json:
    """The parked call replies in the retry's place."""
    state = open_state(retry)
    assert state and state.worker
    if state.worker != gateway.table.me:
        raise LOST if state.worker.id in retry.request.avoid else Elsewhere(state.worker)
    await gateway.parking.resume(retry, state)
    return b""


def _outcome_of(gateway: Gateway, call: Call, fault: Exception) -> Json | RpcError:
    """A tool call that failed is a result, so that the model reads why. Anything else is an error."""
    data = None
    match fault:
        case RpcError():
            outcome, code, message = "error", fault.code, fault.message
        case Refused():
            outcome, code, message = "invalid", errors.INVALID_PARAMS, str(fault)
        case RecursionError():
            outcome, code, message = "invalid", errors.INVALID_PARAMS, "The JSON is nested too deeply"
        case Overloaded():
            outcome, code = "limited", errors.OVERLOADED
            message = f"{str(fault).rstrip('.')}. Nothing ran; retry in {round(fault.retry_after, 2):g} s."
            data = {RETRY_AFTER_KEY: fault.retry_after}
        case BackendError():
            log.info("%s failed: %s", call.name or call.method, fault)
            outcome, code = "failed", errors.BACKEND_FAILED
            message = f"{str(fault).rstrip('.')}. The call {'may have run' if fault.sent else 'did not run'}."
        case _:
            log.error("%s failed", call.method, exc_info=fault)
            outcome, code, message = "failed", errors.INTERNAL_ERROR, "The gateway failed; its log says why"
    if call.outcome == "ok":
        call.outcome = outcome
    if isinstance(fault, RpcError):
        return fault
    if isinstance(fault, LacksScope) and isinstance(call.outlet, Response) and not call.outlet.streaming:
        resource = OAuthResource(call.view.config.snapshot, gateway.base_url)
        challenge = resource.insufficient_scope(call.request.path, fault.scopes, call.request.host)
        raise HttpError(403, message, [(b"www-authenticate", challenge.encode())], call.id)
    if call.method == "tools/call":
        return call.fit(text_result(message, failed=True, meta=data))
    return RpcError(code, message, data)


def _record(
    gateway: Gateway, call: Call, method: str, seconds: float, outcome: Json | RpcError | None
) -> None:
    _DURATIONS.record((method, call.mount.name if call.mount else "", call.outcome), seconds)
    if call.mount:
        call.mount.upstream.meter.record(seconds, call.outcome != "ok")
    if call.trace:
        call.trace.end(call, outcome)
    if call.name:
        arguments = result = None
        if gateway.options.audit_payloads and call.arguments is not None:
            arguments, result = call.arguments, None if isinstance(outcome, RpcError) else outcome
        gateway.audit.call(
            call.caller, method, call.name, call.policy, call.outcome, seconds, arguments, result, call.trial
        )
