"""Repairs JSON that lenient parsers read and a strict one refuses.

JavaScript's `slice` leaves half an emoji, Python's `json` writes `NaN`, and a server that formats its JSON by
hand leaves a last comma, or a tab or a Windows path unescaped. Each repair keeps the rest of the text, and
every digit. Apart from the check for UTF-8, only text that has failed to parse comes here.
"""

import codecs
import contextlib
import json
import re
from collections import deque
from typing import Any

import msgspec

from dataplane.protocol.pieces import decoded_in_pieces

# Stands for an escaped backslash while the other escapes are examined. Valid UTF-8 never has this byte.
_BACKSLASH = b"\xff"
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
_NO_ESCAPE = re.compile(rb'\\(?!["/bfnrt]|u[0-9a-fA-F]{4})')
_LAST_COMMA = re.compile(rb",(?=\s*+[\]}])")
_STRING_OR_LAST_COMMA = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|' + _LAST_COMMA.pattern)
# Noise may follow a value. A quote or a comma there shows that a stray bracket has ended the value early.
_BETWEEN_VALUES = re.compile(r'[^"{,]*+(?:(?=\{)|,?\s*\Z)')
_BLOCK_TYPES = ("text", "image", "audio", "resource", "resource_link")

_lenient = json.JSONDecoder(
    strict=False, parse_constant=lambda _: None, parse_float=msgspec.Raw, parse_int=msgspec.Raw
)


def as_utf8(data: bytes | bytearray) -> bytes | bytearray:
    """The same bytes if they are UTF-8. Otherwise U+FFFD stands for each byte that is not."""
    if data.isascii():
        return data
    try:
        # A large message is not held twice.
        deque(decoded_in_pieces(data), maxlen=0)
    except UnicodeDecodeError:
        return data.decode(errors="replace").encode()
    return data


def without_lone_surrogates(text: bytes) -> bytes:
    """JSON text in UTF-8, with U+FFFD for each half of a surrogate pair that lacks its other half."""
    return _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(b"\\\\", _BACKSLASH)).replace(_BACKSLASH, b"\\\\")


def repaired(text: bytes) -> bytes | None:
    """Strict JSON for UTF-8 text that is nearly JSON, or None. `NaN` and `Infinity` become null."""
    try:
        return msgspec.json.encode(_lenient.decode(_respelled(text)))
    except (ValueError, RecursionError):
        return None


def repaired_values(text: bytes) -> tuple[list[bytes], bytes]:
    """Strict JSON for each value that the text starts with, and the rest from the first bad one on."""
    source, values = _respelled(text).lstrip(), []
    at = 0
    with contextlib.suppress(ValueError, RecursionError):
        while at < len(source):
            value, end = _lenient.raw_decode(source, at)
            if not (gap := _BETWEEN_VALUES.match(source, end)):
                break
            values.append(msgspec.json.encode(value))
            at = gap.end()
    return values, source[at:].encode()


def _respelled(text: bytes) -> str:
    """Without bad escapes, halves of surrogate pairs, and commas before a closing bracket."""
    text = _NO_ESCAPE.sub(_BACKSLASH, text.removeprefix(codecs.BOM_UTF8).replace(b"\\\\", _BACKSLASH))
    if _LAST_COMMA.search(text):
        text = _STRING_OR_LAST_COMMA.sub(rb"\1", text)
    return _LONE_SURROGATE.sub(rb"\\ufffd", text).replace(_BACKSLASH, b"\\\\").decode()


def repaired_result(result: bytes) -> bytes:
    """A tool's result with `content` as a list of blocks and `isError` as a boolean, if it is an object."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(result, type=dict[str, msgspec.Raw])
        if (content := bytes(fields.get("content", b"null"))) != b"null":
            listed = content if content.startswith(b"[") else b"[%b]" % content
            fields["content"] = list(map(_block, msgspec.json.decode(listed, type=list[msgspec.Raw])))
        if "isError" in fields:
            said = msgspec.json.decode(fields["isError"])
            with contextlib.suppress(msgspec.ValidationError):
                said = msgspec.convert(said, bool, strict=False)
            fields["isError"] = bool(said)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return result
    return msgspec.json.encode(fields)


def _block(item: msgspec.Raw) -> object:
    value = msgspec.json.decode(item)
    if isinstance(value, dict) and value.get("type") in _BLOCK_TYPES:
        return item
    return {"type": "text", "text": value if isinstance(value, str) else bytes(item).decode()}
