"""Writes a multipart body: an object's properties as named parts, or an array's items in order."""

import mimetypes
import secrets
from collections.abc import Iterator
from typing import Any

from dataplane.backends.rest import styles, xml
from dataplane.backends.rest.content import Content, of_file, of_text
from dataplane.errors import Refused
from toolway.catalog.media_types import MULTIPART, OCTETS, essence, kind_of
from toolway.catalog.plan import BODY, Body, Field

# As browsers write them in a part's name.
_IN_QUOTES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "%5C"})


def write(body: Body, value: Any) -> tuple[bytes, str]:
    if type(value) is dict:
        parts = _named(body, value)
    elif type(value) is list:
        parts = _positional(body, value)
    else:
        raise Refused(f"{BODY!r} must be an object, with one property for each part.")
    boundary = secrets.token_hex(16)
    chunks = []
    for name, part in parts:
        head = f"--{boundary}"
        if name is not None:
            head += f'\r\nContent-Disposition: form-data; name="{name.translate(_IN_QUOTES)}"'
            head += f'; filename="{part.filename.translate(_IN_QUOTES)}"' if part.filename else ""
        head += f"\r\nContent-Type: {part.media_type}" if part.media_type else ""
        chunks += [f"{head}\r\n\r\n".encode(), part.data, b"\r\n"]
    chunks.append(f"--{boundary}--\r\n".encode())
    return b"".join(chunks), f"{essence(body.media_type)}; boundary={boundary}"


def _named(body: Body, value: dict[str, Any]) -> Iterator[tuple[str | None, Content]]:
    for name, inner in value.items():
        field = body.fields.get(name, styles.DEFAULT_FIELD)
        if inner is None:
            continue
        if field.style:
            for key, text in styles.field_pairs(name, inner, field, str):
                styles.check_own(key, name, value)
                yield key, Content(text.encode(), field.media_type)
        else:
            items = inner if type(inner) is list else [inner]
            yield from ((name, _part(name, item, field)) for item in items if item is not None)


def _positional(body: Body, value: list[Any]) -> Iterator[tuple[str | None, Content]]:
    # RFC 7578 wants a name on every part, also where the document gives none.
    name = "file" if essence(body.media_type) == MULTIPART else None
    rest = body.fields.get("", styles.DEFAULT_FIELD)
    return (
        (name, _part(name or BODY, item, body.fields.get(str(at), rest))) for at, item in enumerate(value)
    )


def _part(name: str, item: Any, field: Field) -> Content:
    media_type = "" if "*" in field.media_type else field.media_type
    if field.binary and type(item) is str:
        file = of_file(name, item, media_type)
        # Servers tell a file from a field by its name, and some its format.
        suffix = "" if file.media_type == OCTETS else mimetypes.guess_extension(file.media_type) or ""
        return file._replace(filename=file.filename or name + suffix)
    if field.xml and type(item) is dict:
        return Content(xml.write(item, field.xml), media_type)
    if field.style == "json" or type(item) is dict or type(item) is list:
        label = media_type if kind_of(media_type) == "json" else "application/json"
        return Content(styles.as_json(item).encode(), label)
    return of_text(styles.scalar(item), media_type)
