"""What can still be made of a server's message that is not valid JSON-RPC.

Its call has probably run. So the message is repaired if it can be, and is otherwise tied to its call, which
then fails without waiting for its timeout.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.errors import INTERNAL_ERROR, BackendError, RpcError
from dataplane.protocol.jsonrpc import ErrorObject, Message, encode, parse
from dataplane.protocol.repair import as_utf8, repaired_values
from toolway.v1.status_pb2 import ERROR_KIND_PROTOCOL

# Every server writes a message's own keys within this many bytes of its start or its end.
EDGE_BYTES = 512
# A damaged reply may be only a child's log of the real one, which gets this long to follow.
GRACE_SECONDS = 0.25
# An error that is no JSON-RPC error object is quoted up to here.
MAX_ERROR_CHARACTERS = 2_000

# A child may leave a terminal's colour code before its message.
_COLOUR_CODES = re.compile(rb"\A(?:\x1b\[[0-9;]*m)+")
_OPENING = re.compile(rb'\W*\{\s*"(?:jsonrpc|id|result|error)"')
_KIND = re.compile(rb'"(method|result|error)"\s*:')
_ID = re.compile(rb'"id"\s*:\s*"?(\d{1,10})')


class _Reply(msgspec.Struct, forbid_unknown_fields=True):
    """A line of a child's JSON log may have an `id` and a `result` too, but it has other keys as well."""

    id: int | float | str | None = None
    jsonrpc: Any = None
    method: None = None
    params: None = None
    result: Raw = Raw()
    error: Any = None


def salvaged(data: bytes) -> Message | list[Raw] | None:
    """Messages that ran into each other come as a batch, whose last member may still be damaged."""
    values, rest = repaired_values(bytes(as_utf8(_COLOUR_CODES.sub(b"", data))))
    if not values:
        return None
    if rest or len(values) > 1:
        return [Raw(each) for each in (*values, rest) if each]
    try:
        return parse(values[0])
    except RpcError:
        return _lax_reply(values[0])


def unreadable() -> BackendError:
    message = "The backend's reply to the call is not valid JSON-RPC"
    return BackendError(message, sent=True, kind=ERROR_KIND_PROTOCOL)


def _lax_reply(text: bytes) -> Message | None:
    """A reply that lacks `jsonrpc`, has an id such as 7.0, or gives its error in a form of its own."""
    try:
        reply = msgspec.json.decode(text, type=_Reply)
    except (msgspec.DecodeError, RecursionError):
        return None
    if reply.id is None and reply.jsonrpc is None:
        return None
    request_id = int(reply.id) if isinstance(reply.id, float) else reply.id
    if not reply.error:
        return Message(id=request_id, result=reply.result) if reply.result else None
    said = reply.error if isinstance(reply.error, str) else encode(reply.error).decode()
    return Message(id=request_id, error=ErrorObject(INTERNAL_ERROR, said[:MAX_ERROR_CHARACTERS]))


def call_named_by(data: bytes, calls: Mapping[Any, PendingRequest]) -> PendingRequest | None:
    """The call whose id an unreadable reply has."""
    head, tail = data[:EDGE_BYTES], data[-EDGE_BYTES:]
    kind = _KIND.search(head)
    if not _OPENING.match(head) or (kind and kind[1] == b"method"):
        return None
    ids = map(int, _ID.findall(head) + _ID.findall(tail))
    return next((calls[each] for each in ids if each in calls), None)


def is_reply(data: bytes, *, any_id: bool) -> bool:
    """Whether an unreadable message starts as a reply does.

    Unless `any_id`, no id may come before its result. The TypeScript SDK writes the id last, so a reply that
    was cut short has none.
    """
    head = data[:EDGE_BYTES]
    kind = _KIND.search(head)
    if not (_OPENING.match(head) and kind) or kind[1] == b"method":
        return False
    return any_id or not _ID.search(head, 0, kind.start())
