"""Turns an HTTP reply into a tool result. A JSON reply is spliced in as it came, so no digit changes."""

import base64
import re
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import msgspec

from dataplane.backends.rest import pages
from dataplane.backends.rest.decoding import Redact, json_in, label_of, text_of
from dataplane.backends.transport.http import BackendResponse
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import Result
from toolway.catalog.media_types import OCTETS

# An error page must not fill the model's context.
MAX_ERROR_CHARACTERS = 8_000
MAX_HEADER_CHARACTERS = 2_000

_encode = msgspec.json.Encoder().encode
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


@lru_cache(maxsize=1024)
def _shown(names: tuple[str, ...], documented: tuple[str, ...], method: str, is_json: bool) -> frozenset[str]:
    always: tuple[str, ...] = _ABOUT_RESOURCE if method in ("HEAD", "OPTIONS") else ()
    # This header names a download. Some frameworks put a made-up name on every JSON reply.
    if not is_json:
        always += ("content-disposition",)
    return frozenset(
        name
        for name, key in zip(names, map(str.lower, names), strict=True)
        if key in always or ((key in documented or _USEFUL.search(key)) and not _NEVER_SHOWN.search(key))
    )


def _header_lines(headers: Mapping[str, str], names: frozenset[str], redact: Redact) -> str:
    lines = (f"\n{name.lower()}: {value}" for name, value in headers.items() if name in names)
    return "".join(redact(line.encode(errors="replace")).decode()[:MAX_HEADER_CHARACTERS] for line in lines)


def is_feed(response: BackendResponse) -> bool:
    """Whether a reply is a series of events or lines, which need never end and is of use in part."""
    if "content-length" in response.headers:
        return False
    label = label_of(response.headers.get("content-type", ""))
    return label.kind == "lines" or label.media_type in ("text/event-stream", "text/plain")


def result_of(
    response: BackendResponse,
    method: str,
    documented: tuple[str, ...],
    redact: Redact,
    uri: str,
    why_unfinished: str = "",
) -> Result:
    """`uri` names a binary reply. The backend's own URL is not for callers to see."""
    status, headers, body = response.status, response.headers, response.body
    label = label_of(headers.get("content-type", ""))
    media_type = label.media_type
    names = _shown(tuple(headers), documented, method, label.kind == "json")
    lines = _header_lines(headers, names, redact) if names else ""
    failed = status >= 300 and status != 304
    if 300 <= status < 400 and failed:
        lines += "\nThe gateway did not follow this redirect."
    if failed and response.after_write:
        lines += (
            "\nThe backend took the call and said where its outcome is, and only reading that has failed. "
            "Do not send the call again before you have checked its effect."
        )
    if why_unfinished:
        lines += f"\nThis is only the start of the reply. {why_unfinished}."
        if is_feed(response):
            body = body[: body.rfind(b"\n") + 1] or body
        else:
            failed = True
    text = text_of(body, label, redact, status >= 400) if body else b""
    if failed:
        said = f"({len(body)} bytes of {media_type or 'binary data'})" if text is None else text.decode()
        return Result(_failure(_status_line(status) + lines, said, media_type, redact))
    if not body:
        return Result(b'{"content":[%b],"isError":false}' % _text_block(_status_line(status) + lines))
    notes: tuple[str, ...] = ()
    after = b""
    if status == 201 and not lines:
        # It adds nothing to what the body says, so it need not intrude on the structured content.
        after = b"," + _text_block(_status_line(status))
    elif lines or status != 200:
        notes = (_status_line(status) + lines,)
    if text is None:
        block = _binary_block(redact(body), media_type, uri)
    else:
        value, is_exact = json_in(text, label.kind)
        if value:
            # Steps read only the value of a `JsonReply`, so a text that may hold more is written out now.
            reply = JsonReply(text, value, after)
            return Result(reply if is_exact else bytes(reply), notes=notes)
        block = _text_block(text.decode())
    return Result(b'{"content":[%b%b],"isError":false}' % (block, after), notes=notes)


def _status_line(status: int) -> str:
    return f"HTTP {status}{_REASONS.get(status, '')}"


def _text_block(text: str) -> bytes:
    return b'{"type":"text","text":%b}' % _encode(text)


def _binary_block(body: bytes, media_type: str, uri: str) -> bytes:
    data = base64.b64encode(body).decode()
    media_type = "image/jpeg" if media_type == "image/jpg" else media_type
    block: dict[str, Any]
    if media_type in _IMAGES or media_type.startswith("audio/"):
        block = {"type": media_type.partition("/")[0], "data": data, "mimeType": media_type}
    else:
        resource = {"uri": uri, "mimeType": media_type or OCTETS, "blob": data}
        block = {"type": "resource", "resource": resource}
    return _encode(block)


def _failure(head: str, text: str, media_type: str, redact: Redact) -> bytes:
    room = MAX_ERROR_CHARACTERS
    if pages.is_page(text, media_type):
        # A secret that the page had escaped is now plain.
        text, room = redact(pages.visible_text(text).encode()).decode(), pages.MAX_TEXT_CHARACTERS
    if len(text) > room:
        text = f"{text[:room]}… ({len(text) - room} more characters)"
    return b'{"content":[%b],"isError":true}' % _text_block(f"{head}\n\n{text}".rstrip())
