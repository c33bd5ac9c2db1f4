"""Turns an HTTP reply into a tool result. A JSON reply is spliced in as it came, so no digit changes."""

import base64
import codecs
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import msgspec

from dataplane.upstream.http import Response

# An error page must not fill the model's context.
MAX_ERROR_CHARACTERS = 8_000
MAX_HEADER_CHARACTERS = 2_000

Redact = Callable[[bytes], bytes]

_encode = msgspec.json.Encoder().encode
_check_json = msgspec.json.Decoder(msgspec.Raw).decode
_REASONS = {status.value: f" {status.phrase}" for status in HTTPStatus}
# What a model needs in order to go on: the next page, a new resource, a version to update, when to retry.
_USEFUL = re.compile(
    r"^(link|etag|content-range|retry-after|deprecation|sunset|azure-asyncoperation)$"
    r"|location$|rate-?limit|pagina|(^|-)(pages?|total|next|prev|cursor|continuation|has-?more)"
)
_NEVER_SHOWN = re.compile(
    r"cookie|authorization|authenticate|^access-control-"
    r"|^(date|vary|server|connection|cache-control|content-(type|length|encoding))$"
)
_ABOUT_RESOURCE = ("allow", "content-type", "content-length", "last-modified")
# The formats that model APIs take as images.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT = re.compile(r"^text/|json|xml$|yaml|javascript|urlencoded|graphql|sql$|csv$")
_DECLARED_CHARSET = re.compile(rb"""(?:<\?xml[^>]*encoding|<meta[^>]*charset)=["']?([\w-]+)""", re.IGNORECASE)


@lru_cache(maxsize=1024)
def _shown(names: tuple[str, ...], documented: tuple[str, ...], method: str) -> frozenset[str]:
    always = _ABOUT_RESOURCE if method in ("HEAD", "OPTIONS") else ()
    return frozenset(
        name
        for name, key in zip(names, map(str.lower, names), strict=True)
        if key in always or ((key in documented or _USEFUL.search(key)) and not _NEVER_SHOWN.search(key))
    )


def _notes(headers: Mapping[str, str], names: frozenset[str], redact: Redact) -> str:
    lines = (f"\n{name.lower()}: {value}" for name, value in headers.items() if name in names)
    return "".join(redact(line.encode(errors="replace")).decode()[:MAX_HEADER_CHARACTERS] for line in lines)


@lru_cache(maxsize=256)
def _content_type(header: str) -> tuple[str, str, bool]:
    """The media type, its charset if that is a known one, and whether it is text."""
    media_type, _, options = header.encode("ascii", "ignore").decode().lower().partition(";")
    charset = options.partition("charset=")[2].partition(";")[0].strip("\"' ")
    return media_type.strip(), _known(charset), bool(_TEXT.search(media_type.strip()))


def _known(charset: str) -> str:
    try:
        b"a".decode(charset, "replace")
    except (LookupError, ValueError):
        return ""
    return codecs.lookup(charset).name


def result_of(
    response: Response, method: str, documented: tuple[str, ...], redact: Redact, uri: str
) -> bytes:
    """`uri` names a binary reply. The backend's own URL is not for callers to see."""
    status, headers, body = response.status, response.headers, response.body
    media_type, charset, is_text = _content_type(headers.get("content-type", ""))
    names = _shown(tuple(headers), documented, method)
    notes = _notes(headers, names, redact) if names else ""
    text = _text_of(body, charset, is_text, media_type, redact) if body else ""
    if status >= 300 and status != 304:
        return _failure(status, notes, text, media_type, len(body))
    if not body:
        return b'{"content":[%b],"isError":false}' % _text_block(_status_line(status) + notes)
    after = b"," + _text_block(_status_line(status) + notes) if notes or status != 200 else b""
    if text is None:
        return b'{"content":[%b%b],"isError":false}' % (_binary_block(redact(body), media_type, uri), after)
    if value := _json_in(text, media_type):
        value = value if value[0] == 123 else b'{"result":%b}' % value
        frame = b'{"content":[{"type":"text","text":%b}%b],"structuredContent":%b,"isError":false}'
        return frame % (_encode(text), after, value)
    return b'{"content":[%b%b],"isError":false}' % (_text_block(text), after)


def _status_line(status: int) -> str:
    return f"HTTP {status}{_REASONS.get(status, '')}"


def _text_block(text: str) -> bytes:
    return b'{"type":"text","text":%b}' % _encode(text)


def _text_of(body: bytes, charset: str, is_text: bool, media_type: str, redact: Redact) -> str | None:
    """None for a binary reply."""
    if not is_text and media_type:
        return None
    if body[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        charset = "utf-16"
    elif not charset and body[:1] == b"<" and (declared := _DECLARED_CHARSET.search(body, 0, 1024)):
        charset = _known(declared[1].decode())
    if charset not in ("", "utf-8", "ascii"):
        body = body.decode(charset, "replace").encode(errors="replace")
    try:
        return redact(body).decode().removeprefix("\ufeff")
    except UnicodeDecodeError:
        # Text of an unknown charset stays whole, as bytes, unless the backend says that it is UTF-8.
        return redact(body).decode(errors="replace") if charset or "json" in media_type else None


def _json_in(text: str, media_type: str) -> bytes:
    """The JSON value on one line, or nothing. Servers often label an object or array as plain text."""
    if "json" not in media_type and text.lstrip()[:1] not in ("{", "["):
        return b""
    data = text.encode().strip()
    if media_type.endswith(("ndjson", "jsonl", "jsonlines", "json-seq")):
        lines = data.replace(b"\x1e", b"").splitlines()
        data = b"[%b]" % b",".join(line for line in lines if line.strip())
    with suppress(msgspec.DecodeError, RecursionError):
        _check_json(data)
        return msgspec.json.format(data, indent=-1) if b"\n" in data or b"\r" in data else data
    return b""


def _binary_block(body: bytes, media_type: str, uri: str) -> bytes:
    data = base64.b64encode(body).decode()
    block: dict[str, Any]
    if media_type in _IMAGES or media_type.startswith("audio/"):
        block = {"type": media_type.partition("/")[0], "data": data, "mimeType": media_type}
    else:
        resource = {"uri": uri, "mimeType": media_type or "application/octet-stream", "blob": data}
        block = {"type": "resource", "resource": resource}
    return _encode(block)


def _failure(status: int, notes: str, text: str | None, media_type: str, size: int) -> bytes:
    if text is None:
        text = f"({size} bytes of {media_type or 'binary data'})"
    elif len(text) > MAX_ERROR_CHARACTERS:
        text = f"{text[:MAX_ERROR_CHARACTERS]}… ({len(text) - MAX_ERROR_CHARACTERS} more characters)"
    if status < 400:
        notes += "\nThe gateway did not follow this redirect."
    message = f"{_status_line(status)}{notes}\n\n{text}".rstrip()
    return b'{"content":[%b],"isError":true}' % _text_block(message)
