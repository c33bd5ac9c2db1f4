"""The `requestState` that a modern client carries from a question back to its retry.

It is sealed, and bound to the caller, the endpoint and the request, so a client can neither forge
one nor use it for another call.
"""

import hashlib
import time

import msgspec

from dataplane.calls.call import Call
from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.protocol.jsonrpc import read
from dataplane.questions.legacy import ANSWER_SECONDS
from dataplane.sessions.ticket import Owner, open_token, seal_token
from toolway.secrets.sealing import BadSeal


class RequestState(msgspec.Struct, omit_defaults=True):
    expires: float = 0
    # A modern backend's own state, and the replica that can read it.
    inner: str | None = None
    replica: str | None = None
    # A call that is parked: where, which, and the round that this state may continue.
    worker: Owner | None = None
    parked: int = 0
    round: int = 0
    # The backend refused the call until the user has visited a URL, so the retry is a new call.
    afresh: bool = False


def seal_state(call: Call, state: RequestState) -> str:
    state.expires = time.time() + ANSWER_SECONDS
    return seal_token(call.view.config.keys, state, _purpose(call))


def open_state(call: Call) -> RequestState | None:
    token = read(call.params.get("requestState"), str | None, "requestState")
    if token is None:
        return None
    try:
        state = open_token(call.view.config.keys, token.encode(), _purpose(call), RequestState)
    except BadSeal:
        raise RpcError(INVALID_PARAMS, "This requestState was not issued for this request") from None
    if state.expires < time.time():
        raise RpcError(INVALID_PARAMS, "This requestState has expired")
    return state


def _purpose(call: Call) -> bytes:
    named = [read(call.params.get(key), object, key) or None for key in ("name", "uri", "arguments")]
    request = [call.caller.subject, call.view.endpoint.name, call.method, named]
    return b"request state " + hashlib.sha256(msgspec.json.encode(request, order="sorted")).digest()
