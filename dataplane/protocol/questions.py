"""Questions that a backend puts to a client: elicitation, sampling and roots."""

import secrets
from typing import Any

import msgspec

from dataplane.errors import METHOD_NOT_FOUND, MISSING_CAPABILITY, RpcError
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.revisions import LATEST_LEGACY, is_modern

ELICIT = "elicitation/create"
ROOTS = "roots/list"
_CAPABILITY = {ELICIT: "elicitation", "sampling/createMessage": "sampling", ROOTS: "roots"}


class Question(msgspec.Struct):
    method: str
    params: dict[str, msgspec.Raw] | None = None


class InputRequired(msgspec.Struct, rename="camel"):
    input_requests: dict[str, Question] | None = None
    request_state: str | None = None


def fit_question(method: str, params: Params, client: ClientProfile) -> Params:
    """The question as this client takes it. Raises RpcError if the client never offered to answer it."""
    capability = _CAPABILITY.get(method)
    if capability is None:
        raise RpcError(METHOD_NOT_FOUND, f"A client cannot be asked {method}")
    offered = client.capabilities.get(capability)
    by_url = method == ELICIT and read(params.get("mode"), Any) == "url"
    if offered is None or (by_url and not (isinstance(offered, dict) and "url" in offered)):
        needed: dict[str, Any] = {capability: {"url": {}} if by_url else {}}
        message = f"The backend needs {'URL ' * by_url}{capability}, which this client does not offer"
        raise RpcError(MISSING_CAPABILITY, message, {"requiredCapabilities": needed})
    if by_url and is_modern(client.revision):
        return {key: value for key, value in params.items() if key != "elicitationId"}
    if by_url and client.revision == LATEST_LEGACY:
        return {"elicitationId": secrets.token_hex(8)} | params
    return params


def answer_for_nobody(method: str) -> Any:
    """The reply to a question that comes outside any call, where no client can be asked."""
    if method == ROOTS:
        return {"roots": []}
    raise RpcError(METHOD_NOT_FOUND, "The client can be asked only during a call")


def input_required(questions: dict[str, tuple[str, Params]], state: str) -> bytes:
    requests = {key: {"method": method, "params": params} for key, (method, params) in questions.items()}
    return encode({"resultType": "input_required", "inputRequests": requests, "requestState": state})
