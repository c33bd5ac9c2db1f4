"""The bytes of an argument that is a text or a file, as a whole body or as one part."""

import base64
from typing import Any, NamedTuple
from urllib.parse import unquote

from dataplane.errors import Refused
from toolway.catalog.media_types import OCTETS, charset_of

_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class Content(NamedTuple):
    data: bytes
    media_type: str
    filename: str = ""


def of_text(text: str, media_type: str) -> Content:
    charset = charset_of(media_type)
    if not charset and not text.isascii() and media_type.startswith("text/"):
        media_type += "; charset=utf-8"
    try:
        return Content(text.encode(charset or "utf-8"), media_type)
    except (UnicodeError, LookupError):
        raise Refused(f"The body is sent as {charset}, which lacks some of its characters.") from None


def of_file(name: str, value: Any, declared: str) -> Content:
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
