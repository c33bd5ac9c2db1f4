"""Sends a request to an MCP backend, and carries the questions that come back as results.

A legacy backend asks through `Exchange.ask`. A modern one ends its request with `input_required`:
a modern client gets that as it is, with the state sealed, while for anyone else the gateway
asks the questions itself and repeats the request with the answers. Those rounds share one deadline.
A tool call that the backend turns into a task raises `TaskStarted`.
"""

from typing import Any

from msgspec import Raw

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.calls.exchange import CallExchange, exchange_with
from dataplane.calls.request_state import RequestState
from dataplane.errors import URL_ELICITATION_REQUIRED, BackendError, Overloaded, Refused, RpcError
from dataplane.pipeline.isolation import Isolation, release
from dataplane.pipeline.tasks import BackendTask, TaskStarted
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import Json, encode, read
from dataplane.protocol.questions import ELICIT, InputRequired, Question, fit_question, input_required
from dataplane.protocol.repair import repaired_result
from dataplane.protocol.results import Result, Shape, shape_of
from dataplane.protocol.tasks import state_of
from dataplane.routing.apps import told_to
from toolway.catalog import Tool
from toolway.v1.status_pb2 import ERROR_KIND_UNSPECIFIED

# Ends a backend that asks for ever.
MAX_ROUNDS = 32
# Before repeating a request for which the backend asked nothing, times the round.
RETRY_SECONDS = 0.05


async def forward(isolation: Isolation, call: Call, mount: Mount, params: Params) -> Result:
    """Relay a request for a prompt or a resource, which needs no pipeline."""
    handle = await isolation.handle_for(call, mount.upstream)
    try:
        exchange = exchange_with(mount, call, call.record)
        exchange.client = told_to(mount.name, call.view, call.client)
        return await relay(exchange, handle, call.method, params)
    finally:
        release(handle)


async def relay(
    exchange: CallExchange, handle: SessionHandle, method: str, params: Params, tool: Tool | None = None
) -> Result:
    call, mount, replica, deadline = exchange.call, exchange.mount, None, None
    try:
        if "requestState" in params:
            params, replica = _resumed(call.state or RequestState(), params)
        for number in range(MAX_ROUNDS):
            await mount.upstream.concurrency.acquire(exchange.caller.subject)
            exchange.begin_request()
            try:
                reply = await handle.session.request(
                    method, params, exchange, tool=tool, replica=replica, deadline=deadline
                )
            finally:
                exchange.end_request()
            result, shape = _scanned(reply.result, tool)
            if tool and (shape.result_type == "task" or (shape.task and "task" in params)):
                modern = shape.result_type == "task"
                state = state_of(reply.result if modern else shape.task)
                task = BackendTask(exchange, handle, state.task_id, reply.replica, modern=modern)
                raise TaskStarted(task, state, reply.deadline)
            if shape.result_type != "input_required":
                return Result(result, shape, call.view.renamer(mount))
            asked = read(reply.result, InputRequired, "input_required from the backend")
            replica, deadline = reply.replica, reply.deadline
            # Only the process that made a state can read it, and a passing handle's child ends with the call.
            if call.may_start_again and handle.lasting:
                return Result(_with_sealed_state(call, reply.result, asked, replica), shape)
            with deadline, deadline.paused():
                if not asked.input_requests:
                    await mount.upstream.outbound.clock.sleep(RETRY_SECONDS * number)
                answers = await _answers(exchange, asked.input_requests or {})
            params = _retry(params, answers, asked.request_state)
        raise BackendError(f"The backend still asked for input after {MAX_ROUNDS} rounds", sent=True)
    except RpcError as error:
        if error.code == URL_ELICITATION_REQUIRED and call.modern and not call.script:
            return Result(_urls_to_visit(call, error))
        raise
    except (Refused, Overloaded, BackendError) as failure:
        # A failure that says "not sent" returns the approval, and the first round has reached the backend.
        if deadline is None or not call.approved:
            raise
        kind = failure.kind if isinstance(failure, BackendError) else ERROR_KIND_UNSPECIFIED
        raise BackendError(str(failure), sent=True, kind=kind) from None


def _scanned(result: Raw, tool: Tool | None) -> tuple[Json, Shape]:
    try:
        return result, shape_of(result)
    except BackendError:
        if tool is None:
            raise
    mended = repaired_result(bytes(result))
    return mended, shape_of(mended)


def _retry(params: Params, answers: Any, state: str | None) -> Params:
    rest = {key: value for key, value in params.items() if key not in ("inputResponses", "requestState")}
    rest |= {"inputResponses": answers} if answers else {}
    return rest if state is None else rest | {"requestState": state}


def _resumed(state: RequestState, params: Params) -> tuple[Params, str | None]:
    answers = params.get("inputResponses")
    if state.afresh:
        given = read(answers, dict[str, dict[str, Any]] | None, "inputResponses") or {}
        if any(answer.get("action") != "accept" for answer in given.values()):
            raise Refused("The user declined to open the page that the backend needs.")
        answers = None
    return _retry(params, answers, state.inner), state.replica


def _with_sealed_state(call: Call, result: Raw, asked: InputRequired, replica: str) -> Json:
    if asked.request_state is None:
        return result
    state = call.seal(RequestState(inner=asked.request_state, replica=replica))
    return encode(read(result, dict[str, Raw]) | {"requestState": state})


async def _answers(exchange: CallExchange, questions: dict[str, Question]) -> dict[str, Any]:
    return {key: await exchange.ask(one.method, one.params or {}) for key, one in questions.items()}


def _urls_to_visit(call: Call, error: RpcError) -> Json:
    """2025-11-25 refuses a call until its user has been to a page. The modern way is to ask, then retry."""
    pages = (read(error.data, dict[str, Any] | None, "error data from the backend") or {}).get("elicitations")
    if not isinstance(pages, list) or not pages:
        raise BackendError(f"The backend wants a page opened, but names none:\n{error.message}", sent=False)
    questions = {
        str(number): (ELICIT, fit_question(ELICIT, read(page, dict[str, Any]) | {"mode": "url"}, call.client))
        for number, page in enumerate(pages)
    }
    return input_required(questions, call.seal(RequestState(afresh=True)))
