"""What an MCP server means by its HTTP response: a stream, or a failure and of which sort."""

from dataplane.backends.mcp.connections.pending import own_id
from dataplane.backends.transport.errors import SessionGone, TurnedAway, Unauthorized, Unreachable
from dataplane.backends.transport.http import UNAVAILABLE, BackendResponse
from dataplane.errors import (
    HEADER_MISMATCH,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    BackendError,
    Overloaded,
    RpcError,
)
from dataplane.protocol.jsonrpc import Message, parse
from toolway.oauth.challenge import bearer_challenge
from toolway.v1.status_pb2 import ERROR_KIND_UNAVAILABLE

# These refuse a request for its form or address. Any other, such as a proxy's 408 or 499, can follow a run.
_BEFORE_ANY_RUN = frozenset({400, 404, 405, 406, 409, 410, 411, 413, 414, 415, 421, 422, 431})
# A longer body is no mere reason for a refusal, and is not quoted.
MAX_REASON_BYTES = 300


def is_stream(response: BackendResponse) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "").lower()


async def read_failure(
    response: BackendResponse, request_id: int | None = None, *, modern: bool = False, in_session: bool
) -> Exception:
    try:
        body = b"" if is_stream(response) else response.redact(await response.read())
    except BackendError:
        body = b""
    response.discard()
    if response.after_write:
        message = f"The backend redirected the request, which ended in HTTP status {response.status}"
        return BackendError(message, sent=True)
    if response.status in (401, 403):
        return Unauthorized(response.status, bearer_challenge(response.headers))
    wait = response.headers.get("retry-after", "")
    return failure_of(
        response.status, body, wait, request_id=request_id, modern=modern, in_session=in_session
    )


def failure_of(
    status: int, body: bytes, retry_after: str, *, request_id: int | None, modern: bool, in_session: bool
) -> Exception:
    if status in (401, 403, 407):
        # The challenge is never relayed: the caller would sign in at the wrong place.
        return Unauthorized(status)
    if status == 429:
        wait = float(retry_after) if retry_after.isdecimal() and len(retry_after) < 9 else 1.0
        return Overloaded("The backend is limiting the rate of calls", wait)
    error, ours = _error_in(body, request_id)
    code = error.code if error else 0
    if in_session and status in (404, 410) and not (ours and code == METHOD_NOT_FOUND):
        return SessionGone()
    # Servers written after the TypeScript SDK's examples answer a dead session with 400.
    if in_session and status == 400 and b"session" in body.lower() and (not ours or code == -32000):
        return SessionGone()
    other_era = code == UNSUPPORTED_VERSION or (not modern and (code == HEADER_MISMATCH or b"_meta" in body))
    if error and (ours or (modern and code == HEADER_MISMATCH)) and not (other_era and status < 500):
        return error
    if status >= 400 and status not in _BEFORE_ANY_RUN:
        message = f"The backend answered with HTTP status {status}"
        if status in UNAVAILABLE:
            return Unreachable(message, sent=True, kind=ERROR_KIND_UNAVAILABLE)
        return BackendError(message, sent=True)
    return TurnedAway(status, error, _plain_reason(body) if status == 400 else "")


def _plain_reason(body: bytes) -> str:
    is_plain = len(body) <= MAX_REASON_BYTES and not body.lstrip().startswith(b"<")
    return " ".join(body.decode(errors="replace").split()) if is_plain else ""


def _error_in(body: bytes, request_id: int | None) -> tuple[RpcError | None, bool]:
    try:
        message = parse(body)
    except RpcError:
        return None, False
    if isinstance(message, Message) and message.error:
        return message.error.exception(), request_id is not None and own_id(message.id) == request_id
    return None, False
