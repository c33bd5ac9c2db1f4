"""Fits a result, whatever revision it came in, to the revision of the client that gets it.

A result is scanned once for its `Shape`. It is rebuilt only where it holds something that the
client could not take, and even then its large values are copied and not parsed.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from dataplane import errors
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.jsonrpc import Json, encode
from dataplane.protocol.methods import CACHEABLE
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.profile import GATEWAY_INFO
from dataplane.protocol.revisions import MODERN, SERVER_INFO_KEY

# The first revision that knows each kind of content which 2024-11-05 does not.
_KNOWN_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_IDENTITY = b'"_meta":' + encode({SERVER_INFO_KEY: GATEWAY_INFO})
EMPTY_OBJECT = re.compile(rb"\{\s*\}")

Rename = Callable[[str], str]
_Object = dict[str, Raw]


class _Part(msgspec.Struct, gc=False):
    type: str = ""


class _Turn(msgspec.Struct, gc=False):
    content: _Part | None = None


class Shape(msgspec.Struct, rename="camel", gc=False):
    """The parts of a result that decide what happens to it."""

    result_type: str | None = None
    is_error: bool | None = None
    content: list[_Part] | None = None
    messages: list[_Turn] | None = None
    contents: Raw = Raw()
    task: Raw = Raw()
    structured_content: Raw = Raw()
    ttl_ms: Raw = Raw()
    cache_scope: Raw = Raw()
    meta: Raw = msgspec.field(name="_meta", default=Raw())


class Result(msgspec.Struct, frozen=True, gc=False):
    """A result on its way to the client, before it is fitted."""

    body: Json | JsonReply
    # None until something has scanned the JSON.
    shape: Shape | None = None
    # Maps the resource URIs of the result's backend to the ones that the client knows.
    rename: Rename | None = None
    # What the gateway has to tell the model beside the result. `notes.with_notes` writes them in, at the end.
    notes: tuple[str, ...] = ()
    # The HTTP status, as a REST backend hands the result over. It is for the audit log.
    status: int = 0

    @property
    def json(self) -> Json:
        """A `JsonReply` is written out each time, so a step that can do without that takes `body`."""
        return bytes(body) if isinstance(body := self.body, JsonReply) else body

    @property
    def data(self) -> Json:
        """For a step that only reads. The value of a `JsonReply` stands for both its copies."""
        return body.value if isinstance(body := self.body, JsonReply) else body

    def replaced(self, body: Json | JsonReply) -> "Result":
        return Result(body, None, self.rename, self.notes)

    def noted(self, note: str) -> "Result":
        return Result(self.body, self.shape, self.rename, (*self.notes, note))


_PLAIN = Shape()
EMPTY = Result(b"{}", _PLAIN)
_shape = msgspec.json.Decoder(Shape).decode


def shape_of(result: Json | JsonReply) -> Shape:
    if isinstance(result, JsonReply):
        # Text and an object suit every client as they are.
        return _PLAIN
    try:
        return _shape(result)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as fault:
        raise BackendError(f"The backend sent a result that is not valid MCP: {fault}", sent=True) from None


def text_result(text: str, *, failed: bool = False, meta: dict[str, Any] | None = None) -> bytes:
    result: dict[str, Any] = {"content": [{"type": "text", "text": text}], "isError": failed}
    return encode(result | {"_meta": meta} if meta else result)


def json_result(value: bytes) -> bytes:
    """A JSON object as both text and structured content, since clients show one or the other."""
    return encode({"content": [{"type": "text", "text": value.decode()}], "structuredContent": Raw(value)})


def fit(result: Json, shape: Shape, method: str, revision: str, rename: Rename | None = None) -> Json:
    """`rename` maps the backend's resource URIs to the ones that the client knows."""
    modern = revision >= MODERN
    rebuild = bool(rename and shape.contents)
    for part in shape.content or filter(None, (turn.content for turn in shape.messages or ())):
        if part.type != "text":
            rebuild |= _KNOWN_SINCE.get(part.type, "") > revision or bool(rename and "resource" in part.type)
    wrap = not modern and shape.structured_content and memoryview(shape.structured_content)[0] != ord("{")
    # The gateway decided who may see this, so no cache may hand it to another caller.
    shared = modern and shape.cache_scope and bytes(shape.cache_scope) != b'"private"'
    if rebuild or wrap or shared:
        try:
            fields: dict[str, Any] = msgspec.json.decode(result, type=_Object)
            _convert(fields, revision, rename)
        except (msgspec.DecodeError, UnicodeDecodeError) as fault:
            raise BackendError(
                f"The backend sent a result that is not valid MCP: {fault}", sent=True
            ) from None
        if wrap and memoryview(shape.structured_content)[0] == ord("n"):
            del fields["structuredContent"]
        elif wrap:
            fields["structuredContent"] = {"result": shape.structured_content}
        if shared:
            fields["cacheScope"] = "private"
        result = encode(fields)
    return _stamped(result, shape, method) if modern else result


def _stamped(result: Json, shape: Shape, method: str) -> Json:
    """With the fields that a modern result needs and this one lacks."""
    added = [] if shape.result_type else [b'"resultType":"complete"']
    if not shape.meta:
        added.append(_IDENTITY)
    if method in CACHEABLE and shape.result_type != "input_required":
        added += [] if shape.ttl_ms else [b'"ttlMs":0']
        added += [] if shape.cache_scope else [b'"cacheScope":"private"']
    if not added:
        return result
    joint = b"" if EMPTY_OBJECT.fullmatch(result) else b","
    return b"".join((memoryview(result)[:-1], joint, b",".join(added), b"}"))


def _convert(fields: dict[str, Any], revision: str, rename: Rename | None) -> None:
    def objects(key: str) -> list[dict[str, Any]]:
        found = msgspec.json.decode(fields[key], type=list[_Object] | None) if key in fields else None
        if found is not None:
            fields[key] = found
        return found or []

    for part in objects("content"):
        _convert_part(part, revision, rename)
    for turn in objects("messages"):
        if "content" in turn:
            turn["content"] = msgspec.json.decode(turn["content"], type=_Object)
            _convert_part(turn["content"], revision, rename)
    for item in objects("contents") if rename else ():
        rename_field(item, "uri", rename)


def _convert_part(part: dict[str, Any], revision: str, rename: Rename | None) -> None:
    kind = _text(part, "type")
    if kind == "resource" and rename and "resource" in part:
        part["resource"] = msgspec.json.decode(part["resource"], type=_Object)
        rename_field(part["resource"], "uri", rename)
    # A web link is for the client to open by itself.
    elif kind == "resource_link" and not _text(part, "uri").startswith(("https://", "http://")):
        rename_field(part, "uri", rename)
    if _KNOWN_SINCE.get(kind, "") > revision:
        if kind == "audio":
            text = f"Audio ({_text(part, 'mimeType')}), which MCP {revision} cannot carry."
        else:
            text = (
                f"Resource {_text(part, 'name')}: {_text(part, 'uri')} {_text(part, 'description')}".strip()
            )
        part.clear()
        part.update(type="text", text=text)


def rename_field(fields: dict[str, Any], key: str, rename: Rename | None) -> None:
    if rename and key in fields:
        fields[key] = rename(_text(fields, key))


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key, "")
    return value if isinstance(value, str) else msgspec.json.decode(value, type=str | None) or ""


def fit_definition(definition: bytes, revision: str, held: bool = False) -> bytes:
    """A tool's definition without an `outputSchema` that is no object, which legacy clients refuse.

    Where its results may be `held` it has none at all, since clients discard a result that breaks it.
    """
    if (revision >= MODERN and not held) or b'"outputSchema"' not in definition:
        return definition
    fields = msgspec.json.decode(definition, type=_Object)
    schema = msgspec.json.decode(fields.get("outputSchema", b"null"))
    if schema is None or (not held and isinstance(schema, dict) and schema.get("type") == "object"):
        return definition
    del fields["outputSchema"]
    return encode(fields)


def fit_error(error: RpcError, revision: str) -> tuple[RpcError, int]:
    """The error as that revision has it, and its HTTP status.

    A legacy client always gets 200, because it takes a 404 for the end of its session.
    """
    if revision < MODERN:
        return error, 200
    if error.code == errors.RESOURCE_NOT_FOUND:
        return RpcError(errors.INVALID_PARAMS, error.message, error.data), 200
    if error.code in (errors.HEADER_MISMATCH, errors.MISSING_CAPABILITY, errors.UNSUPPORTED_VERSION):
        return error, 400
    return error, 404 if error.code == errors.METHOD_NOT_FOUND else 200
