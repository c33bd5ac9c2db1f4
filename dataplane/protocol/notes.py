"""Writes the gateway's notes into a tool's result, so that the model reads them in any client.

Some clients show the model only the text, and others only `structuredContent`. So each note becomes a
text block, and the list of notes becomes the first key of `structuredContent` if the result has any.

Until then notes travel beside the JSON, in `Result.notes`, so every step sees the backend's own value.
"""

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import EMPTY_OBJECT, Result

NOTES_KEY = "_gateway_notes"
# Bounds the memory of the answers that are kept for definitions.
CACHED_DEFINITIONS = 1024

_OPENING = b"{%b:" % encode(NOTES_KEY)
# Keywords that may refuse a key which the schema does not name.
_CLOSING = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_OPAQUE = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "maxProperties")

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_blocks = msgspec.json.Decoder(list[Raw] | None).decode


def with_notes(result: Result, definition: bytes) -> Result:
    """`definition` is that of the tool which the client called, and whose `outputSchema` it checks."""
    if not result.notes:
        return result
    blocks = [{"type": "text", "text": note} for note in result.notes]
    if isinstance(reply := result.body, JsonReply):
        value = _noted(reply.value, result.notes) if _admits_notes(definition) else reply.value
        return Result(JsonReply(reply.text, value, b"%b,%b" % (reply.blocks, encode(blocks)[1:-1])))
    try:
        fields: dict[str, Any] = _members(result.json)
        content = _blocks(fields.get("content", b"null")) or []
    except (msgspec.DecodeError, RecursionError):
        # The result is not valid MCP, which is reported when it is fitted.
        return result
    if bytes(fields.get("resultType", b"")) == b'"input_required"':
        return result
    fields["content"] = [*content, *blocks]
    structured = bytes(fields.get("structuredContent", b"null"))
    if structured != b"null" and _admits_notes(definition):
        fields["structuredContent"] = Raw(_noted(structured, result.notes))
    return Result(encode(fields), None, result.rename)


def _noted(structured: bytes, notes: tuple[str, ...]) -> bytes:
    """The notes come first, because clients cut a long result at its end."""
    if not structured.startswith(b"{"):
        return encode({NOTES_KEY: notes, "result": Raw(structured)})
    if NOTES_KEY.encode() in structured:
        # The backend may be another gateway.
        members = _members(structured)
        earlier = msgspec.json.decode(members.pop(NOTES_KEY, b"[]"))
        return encode({NOTES_KEY: [*(earlier if type(earlier) is list else [earlier]), *notes]} | members)
    joint = b"" if EMPTY_OBJECT.fullmatch(structured) else b","
    return b"".join((_OPENING, encode(notes), joint, memoryview(structured)[1:]))


@lru_cache(CACHED_DEFINITIONS)
def _admits_notes(definition: bytes) -> bool:
    """Clients discard a result that breaks the tool's `outputSchema`."""
    schema = msgspec.json.decode(_members(definition).get("outputSchema", b"null"))
    if not isinstance(schema, dict):
        return True
    is_open = all(schema.get(keyword, True) in (True, {}) for keyword in _CLOSING)
    return schema.get("type") == "object" and is_open and schema.keys().isdisjoint(_OPAQUE)
