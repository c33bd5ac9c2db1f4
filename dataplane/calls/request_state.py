"""The `requestState` that a modern client carries from a question back to its retry.

It is sealed, and bound to the caller, the endpoint and the request, so a client can neither forge
one nor use it for another call.
"""

import hashlib
import time

import msgspec

from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.peers import Peer
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import read
from dataplane.routing.view import View
from toolway.secrets.sealing import BadSeal, open_token, seal_token

# A person may take a while over a form. After this the backend is told that no answer came.
ANSWER_SECONDS = 15 * 60


class RequestState(msgspec.Struct, omit_defaults=True):
    expires: float = 0
    # A modern backend's own state, and the replica that can read it.
    inner: str | None = None
    replica: str | None = None
    # A call that is parked: where, which, and the round that this state may continue.
    worker: Peer | None = None
    parked: int = 0
    round: int = 0
    # The backend refused the call until the user has visited a URL, so the retry is a new call.
    afresh: bool = False


def seal_state(view: View, method: str, params: Params, state: RequestState) -> str:
    state.expires = time.time() + ANSWER_SECONDS
    return seal_token(view.config.keys, state, _purpose(view, method, params))


def open_state(view: View, method: str, params: Params) -> RequestState | None:
    token = read(params.get("requestState"), str | None, "requestState")
    if token is None:
        return None
    try:
        state = open_token(view.config.keys, token.encode(), _purpose(view, method, params), RequestState)
    except BadSeal:
        raise RpcError(INVALID_PARAMS, "This requestState was not issued for this request") from None
    if state.expires < time.time():
        raise RpcError(INVALID_PARAMS, "This requestState has expired")
    return state


def _purpose(view: View, method: str, params: Params) -> bytes:
    named = [read(params.get(key), object, key) or None for key in ("name", "uri", "arguments")]
    request = [view.caller.subject, view.endpoint.name, method, named]
    return b"request state " + hashlib.sha256(msgspec.json.encode(request, order="sorted")).digest()
