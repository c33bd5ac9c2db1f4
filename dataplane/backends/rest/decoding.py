"""Finds the text, and the JSON, in a reply's bytes. A wrong Content-Type must not damage them."""

import codecs
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from dataplane.protocol.repair import as_utf8, repaired
from toolway.catalog.media_types import OCTETS, charset_of, essence, kind_of
from toolway.catalog.plan import BodyKind
from toolway.numbers import is_json

Redact = Callable[[bytes], bytes]

_DECLARED_CHARSET = re.compile(rb"""(?:<\?xml[^>]*encoding|<meta[^>]*charset)=["']?([\w-]+)""", re.IGNORECASE)
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Label(NamedTuple):
    media_type: str
    # Empty unless it is a known one.
    charset: str
    kind: BodyKind


@lru_cache(maxsize=256)
def label_of(content_type: str) -> Label:
    header = content_type.encode("ascii", "ignore").decode()
    return Label(essence(header), _known(charset_of(header)), kind_of(header) if header else "text")


def _known(charset: str) -> str:
    try:
        b"a".decode(charset, "replace")
    except (LookupError, ValueError):
        return ""
    return codecs.lookup(charset).name


def text_of(body: bytes, label: Label, redact: Redact, is_failure: bool) -> bytes | None:
    """The text in UTF-8, or None for a reply that is kept as bytes.

    A failure can only be text, so it may lose some characters.
    """
    media_type, charset, kind = label
    is_binary = kind in ("binary", "multipart") and not is_failure
    if is_binary and not (media_type == OCTETS and body[:1] in b"{[" and is_json(body)):
        return None
    if body.startswith(_WIDE_MARKS):
        charset = "utf-32" if body[:4] in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE) else "utf-16"
    elif not charset and body[:1] == b"<" and (declared := _DECLARED_CHARSET.search(body, 0, 1024)):
        charset = _known(declared[1].decode())
    elif charset == "iso8859-1" and kind == "json" and as_utf8(body) is body:
        # Servlet containers add this label to whatever has none.
        charset = "utf-8"
    if charset not in ("", "utf-8", "ascii"):
        body = body.decode(charset, "replace").encode(errors="replace")
    body = redact(body)
    if (text := as_utf8(body)) is body:
        return body.removeprefix(codecs.BOM_UTF8)
    is_text = is_failure or (body.lstrip()[:1] in b'{["' if kind in ("json", "lines") else charset)
    return bytes(text) if is_text and b"\0" not in body else None


def json_in(text: bytes, kind: BodyKind) -> tuple[bytes, bool]:
    """The JSON value on one line, or nothing, and whether the text itself is that JSON.

    Servers often label an object or array as plain text.
    """
    if kind != "json" and kind != "lines" and text.lstrip()[:1] not in (b"{", b"["):
        return b"", False
    data = text.strip()
    if kind == "lines":
        lines = data.replace(b"\x1e", b"").splitlines()
        data = b"[%b]" % b",".join(line for line in lines if line.strip())
    if not is_json(data):
        return repaired(data) or b"", False
    return msgspec.json.format(data, indent=-1) if b"\n" in data or b"\r" in data else data, kind != "lines"
