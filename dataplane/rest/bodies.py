"""Writes the `body` argument in its media type."""

import base64
import mimetypes
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from dataplane.errors import Refused
from dataplane.rest import styles, xml
from toolway.plan import BODY, Body, Field

OCTETS = "application/octet-stream"

_encode = msgspec.json.Encoder().encode
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
# As browsers write them in a part's name.
_IN_QUOTES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "%5C"})
_DEFAULT_FIELD = Field()


class Content(NamedTuple):
    data: bytes
    media_type: str
    filename: str = ""


def write(body: Body, value: Any) -> tuple[bytes, str]:
    """The bytes to send, and their Content-Type."""
    kind, media_type = body.kind, body.media_type
    if kind == "json":
        return _encode(value), media_type
    if kind == "binary":
        file = _file(BODY, value, media_type)
        return file.data, file.media_type if "*" in media_type else media_type
    if kind == "multipart":
        return _multipart(body, value)
    if kind == "form" and type(value) is dict:
        value = value | {key: _file_text(key, value[key]) for key in value if _is_file(body, key, value)}
        pairs = styles.form(value, body.fields)
        return "&".join(f"{styles.escape(name)}={text}" for name, text in pairs).encode(), media_type
    if kind == "xml" and type(value) is not str:
        return xml.write(value, body.xml), media_type
    if kind == "lines" and type(value) is not str:
        start = b"\x1e" if "json-seq" in media_type else b""
        items = value if type(value) is list else [value]
        return b"".join(start + _encode(item) + b"\n" for item in items), media_type
    return _text(styles.scalar(value), media_type)


def _text(text: str, media_type: str) -> tuple[bytes, str]:
    charset = media_type.lower().partition("charset=")[2].partition(";")[0].strip('" ')
    if not charset and not text.isascii() and media_type.startswith("text/"):
        media_type += "; charset=utf-8"
    try:
        return text.encode(charset or "utf-8"), media_type
    except (UnicodeError, LookupError):
        raise Refused(f"The body is sent as {charset}, which lacks some of its characters.") from None


def _file(name: str, value: Any, declared: str) -> Content:
    """From base64, in either alphabet and with or without padding, or from a data URL."""
    if type(value) is not str:
        raise Refused(f"{name!r} is a file: give its content as a base64 string.")
    media_type = filename = ""
    if value.startswith("data:") and ";base64," in value:
        head, _, value = value[5:].partition(";base64,")
        media_type, *options = head.split(";")
        filename = unquote(next((option[5:] for option in options if option.startswith("name=")), ""))
    digits = value.translate(_FROM_URL_SAFE)
    try:
        if "=" in value.rstrip("= \t\r\n") or " " in value.strip() or not media_type.isprintable():
            raise ValueError
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise Refused(f"{name!r} is not valid base64. Give the file's content, encoded as base64.") from None
    return Content(data, media_type or (declared if declared and "*" not in declared else OCTETS), filename)


def _is_file(body: Body, name: str, value: dict[str, Any]) -> bool:
    return body.fields.get(name, _DEFAULT_FIELD).binary and type(value[name]) is str


def _file_text(name: str, value: str) -> str:
    try:
        return _file(name, value, "").data.decode()
    except UnicodeDecodeError:
        raise Refused(f"{name!r} is sent in a form, which can carry only a file of UTF-8 text.") from None


def _multipart(body: Body, value: Any) -> tuple[bytes, str]:
    if type(value) is not dict:
        raise Refused(f"{BODY!r} must be an object, with one property for each part.")
    boundary = secrets.token_hex(16)
    chunks = []
    for name, inner in value.items():
        for key, part in _parts(name, inner, body.fields.get(name, _DEFAULT_FIELD)):
            styles.check_own(key, name, value)
            head = f'--{boundary}\r\nContent-Disposition: form-data; name="{key.translate(_IN_QUOTES)}"'
            head += f'; filename="{part.filename.translate(_IN_QUOTES)}"' if part.filename else ""
            head += f"\r\nContent-Type: {part.media_type}" if part.media_type else ""
            chunks += [f"{head}\r\n\r\n".encode(), part.data, b"\r\n"]
    chunks.append(f"--{boundary}--\r\n".encode())
    return b"".join(chunks), f"{body.media_type.partition(';')[0]}; boundary={boundary}"


def _parts(name: str, value: Any, field: Field) -> Iterator[tuple[str, Content]]:
    if value is None:
        return
    if field.style or (field.media_type.endswith("json") and not field.binary):
        for key, text in styles.field_pairs(name, value, field, str):
            yield key, Content(text.encode(), "" if field.style else field.media_type)
        return
    for item in value if type(value) is list else [value]:
        if field.binary and type(item) is str:
            file = _file(name, item, field.media_type)
            # Servers tell a file from a field by its name, and some its format.
            suffix = "" if file.media_type == OCTETS else mimetypes.guess_extension(file.media_type) or ""
            yield name, file._replace(filename=file.filename or name + suffix)
        elif type(item) is dict or type(item) is list:
            yield name, Content(_encode(item), "application/json")
        elif item is not None:
            yield (
                name,
                Content(styles.scalar(item).encode(), "" if "*" in field.media_type else field.media_type),
            )
