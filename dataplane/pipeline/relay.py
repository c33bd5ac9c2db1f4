"""Sends a request to an MCP backend, and carries the questions that come back as results.

A legacy backend asks through `Call.ask`. A modern one ends its request with `input_required`:
a modern client gets that as it is, with the state sealed, while for anyone else the gateway
asks the questions itself and repeats the request with the answers.
"""

import asyncio
from typing import Any

from msgspec import Raw

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount
from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.errors import URL_ELICITATION_REQUIRED, BackendError, Refused, RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import Json, encode, read
from dataplane.protocol.questions import ELICIT, InputRequired, Question, fit_question, input_required
from dataplane.protocol.results import shape_of
from dataplane.questions.state import RequestState, open_state, seal_state
from toolway.catalog import Tool

# Ends a backend that asks for ever.
MAX_ROUNDS = 32
# Before repeating a request for which the backend asked nothing, times the round.
RETRY_SECONDS = 0.05


async def relay(
    call: Call, mount: Mount, handle: SessionHandle, params: Params, tool: Tool | None = None
) -> Json:
    """The result, fitted to the client. Ends a handle that is not `lasting`."""
    replica = None
    try:
        if "requestState" in params:
            params, replica = _resumed(call, params)
        for number in range(MAX_ROUNDS):
            async with mount.upstream.concurrency:
                call.gate = mount.upstream.concurrency
                reply = await handle.session.request(call.method, params, call, tool=tool, replica=replica)
            call.gate = None
            shape = shape_of(reply.result)
            if shape.result_type != "input_required":
                return call.fit(reply.result, shape, call.view.renamer(mount))
            asked, replica = (
                read(reply.result, InputRequired, "input_required from the backend"),
                reply.replica,
            )
            # Only the process that made a state can read it, and a passing handle's child ends with the call.
            if call.modern and handle.lasting and not call.parked:
                return call.fit(_with_sealed_state(call, reply.result, asked, replica), shape)
            if not asked.input_requests:
                await asyncio.sleep(RETRY_SECONDS * number)
            params = _retry(params, await _answers(call, asked.input_requests or {}), asked.request_state)
        raise BackendError(f"The backend still asked for input after {MAX_ROUNDS} rounds", sent=True)
    except RpcError as error:
        if error.code == URL_ELICITATION_REQUIRED and call.modern:
            return _urls_to_visit(call, error)
        raise
    finally:
        if not handle.lasting:
            spawn(handle.end())


def _retry(params: Params, answers: Any, state: str | None) -> Params:
    rest = {key: value for key, value in params.items() if key not in ("inputResponses", "requestState")}
    rest |= {"inputResponses": answers} if answers else {}
    return rest if state is None else rest | {"requestState": state}


def _resumed(call: Call, params: Params) -> tuple[Params, str | None]:
    state = open_state(call) or RequestState()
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
    state = seal_state(call, RequestState(inner=asked.request_state, replica=replica))
    return encode(read(result, dict[str, Raw]) | {"requestState": state})


async def _answers(call: Call, questions: dict[str, Question]) -> dict[str, Any]:
    return {key: await call.ask(one.method, one.params or {}) for key, one in questions.items()}


def _urls_to_visit(call: Call, error: RpcError) -> Json:
    """2025-11-25 refuses a call until its user has been to a page. The modern way is to ask, then retry."""
    pages = (read(error.data, dict[str, Any] | None, "error data from the backend") or {}).get("elicitations")
    if not isinstance(pages, list) or not pages:
        raise BackendError(error.message, sent=False)
    questions = {
        str(number): (ELICIT, fit_question(ELICIT, read(page, dict[str, Any]) | {"mode": "url"}, call.client))
        for number, page in enumerate(pages)
    }
    return input_required(questions, seal_state(call, RequestState(afresh=True)))
