"""Writes the `body` argument in its media type."""

from typing import Any

from dataplane.backends.rest import content, multipart, styles, xml
from dataplane.errors import Refused
from toolway.catalog.plan import BODY, Body
from toolway.numbers import encode


def write(body: Body, value: Any) -> tuple[bytes, str]:
    """The bytes to send, and their Content-Type."""
    kind, media_type = body.kind, body.media_type
    if kind == "json":
        return encode(value), media_type
    if kind == "binary":
        file = content.of_file(BODY, value, media_type)
        return file.data, file.media_type if "*" in media_type else media_type
    if kind == "multipart":
        return multipart.write(body, value)
    if kind == "form" and type(value) is dict:
        value = value | {key: _file_text(key, value[key]) for key in value if _is_file(body, key, value)}
        pairs = styles.form(value, body.fields)
        return "&".join(f"{styles.escape(name)}={text}" for name, text in pairs).encode(), media_type
    if kind == "xml" and type(value) is not str:
        return xml.write(value, body.xml), media_type
    if kind == "lines" and type(value) is not str:
        start = b"\x1e" if "json-seq" in media_type else b""
        items = value if type(value) is list else [value]
        return b"".join(start + encode(item) + b"\n" for item in items), media_type
    return content.of_text(styles.scalar(value), media_type)[:2]


def _is_file(body: Body, name: str, value: dict[str, Any]) -> bool:
    return body.fields.get(name, styles.DEFAULT_FIELD).binary and type(value[name]) is str


def _file_text(name: str, value: str) -> str:
    try:
        return content.of_file(name, value, "").data.decode()
    except UnicodeDecodeError:
        raise Refused(f"{name!r} is sent in a form, which can carry only a file of UTF-8 text.") from None
