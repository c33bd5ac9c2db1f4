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
from dataplane.errors import INTERNAL_ERROR, RpcError
from dataplane.protocol.jsonrpc import ErrorObject, Message, encode, parse
from dataplane.protocol.methods import ENDLESS
from dataplane.protocol.repair import as_utf8, repaired

# Every server writes a message's own keys within this many bytes of its start or its end.
EDGE_BYTES = 512
# An error that is no JSON-RPC error object is quoted up to here.
MAX_ERROR_CHARACTERS = 2_000

# A child may leave a terminal's colour code before its message, and C code the end of a string after it.
_COLOUR_CODES = re.compile(rb"\A(?:\x1b\[[0-9;]*m)+")
_OPENING = re.compile(rb'\W*\{\s*"(?:jsonrpc|id|result|error)"')
_KIND = re.compile(rb'"(method|result|error)"\s*:')
_ID = re.compile(rb'"id"\s*:\s*"?(\d{1,10})')


class _Reply(msgspec.Struct, forbid_unknown_fields=True):
    """A line of a child's JSON log may have an `id` and a `result` too, but it has other keys as well."""

    id: int | float | str
    jsonrpc: Any = None
    method: None = None
    params: None = None
    result: Raw = Raw()
    error: Any = None


def salvaged(data: bytes) -> Message | list[Raw] | None:
    data = _COLOUR_CODES.sub(b"", data).rstrip(b"\0 \r\n")
    if (text := repaired(bytes(as_utf8(data)))) is None:
        return None
    try:
        return parse(text)
    except RpcError:
        return _lax_reply(text)


def _lax_reply(text: bytes) -> Message | None:
    """A reply that lacks `jsonrpc`, has an id such as 7.0, or gives its error in a form of its own."""
    try:
        reply = msgspec.json.decode(text, type=_Reply)
    except (msgspec.DecodeError, RecursionError):
        return None
    request_id = int(reply.id) if isinstance(reply.id, float) else reply.id
    if not reply.error:
        return Message(id=request_id, result=reply.result) if reply.result else None
    said = reply.error if isinstance(reply.error, str) else encode(reply.error).decode()
    return Message(id=request_id, error=ErrorObject(INTERNAL_ERROR, said[:MAX_ERROR_CHARACTERS]))


def call_answered_by(
    data: bytes, calls: Mapping[Any, PendingRequest], carrier: PendingRequest | None
) -> PendingRequest | None:
    """The call that an unreadable message was meant to answer. It came on the response to `carrier`."""
    head, tail = data[:EDGE_BYTES], data[-EDGE_BYTES:]
    kind = _KIND.search(head)
    if not _OPENING.match(head) or (kind and kind[1] == b"method"):
        return None
    ids = [int(found) for found in _ID.findall(head) + _ID.findall(tail)]
    if named := next((calls[each] for each in ids if each in calls), None):
        return named
    if kind is None or (not carrier and _ID.search(head, 0, kind.start())):
        return None
    # The TypeScript SDK writes the id last, so a reply that was cut short has none.
    waiting = [call for call in calls.values() if call.method not in ENDLESS]
    return carrier or (waiting[0] if len(waiting) == 1 else None)
