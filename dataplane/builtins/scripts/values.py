"""Turns a script's Python values into JSON."""

import datetime
import decimal
import re
from typing import Any

from dataplane.protocol.jsonrpc import encode

# A value can hold one list many times over, so its JSON can be far larger than the script's memory.
# Converting runs on the worker's one thread, and stops at this many bytes.
MAX_VALUE_BYTES = 32 * 1024 * 1024
# What each part of a value counts for beside its text. That bounds a value to half a million parts.
PART_BYTES = 64

# The sandbox gives a coroutine back as this text.
_COROUTINE = re.compile(r"<coroutine (external_future\(\d+\)|object \w+.{0,40})>")
# The encoder writes these itself.
_ENCODABLE = (bool, float, type(None), datetime.date, datetime.time, datetime.timedelta)


def to_json(value: Any) -> bytes:
    """Raises `ValueError` for a value that is too large or too deep. Bytes become base64."""
    room = MAX_VALUE_BYTES

    def plain(part: Any) -> Any:
        nonlocal room
        room -= PART_BYTES
        if room < 0:
            raise ValueError("it is too large")
        if isinstance(part, str) and _COROUTINE.fullmatch(part):
            raise ValueError("it holds a call that lacks `await`")
        if isinstance(part, str | bytes):
            room -= len(part)
            return part
        if isinstance(part, dict):
            return {key(name): plain(inner) for name, inner in part.items()}
        if isinstance(part, list | tuple | set | frozenset):
            return [plain(inner) for inner in part]
        if isinstance(part, int):
            room -= part.bit_length()
            return part
        if isinstance(part, _ENCODABLE):
            return part
        if isinstance(part, decimal.Decimal | BaseException):
            return plain(str(part))
        # An instance of a class that the script defined arrives with its attributes.
        return plain(part.attributes if hasattr(part, "attributes") else repr(part))

    def key(name: Any) -> str:
        name = plain(name)
        return name if isinstance(name, str) else encode(name).decode().strip('"')

    try:
        converted = plain(value)
        if room < 0:
            raise ValueError("it is too large")
        return encode(converted)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
