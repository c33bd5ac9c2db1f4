"""Turns a script's Python values into JSON."""

import datetime
import decimal
import math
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
# It gives a view of a dict, and some iterators, as these.
_UNLISTED = re.compile(r"<(map|filter) object>|dict_(keys|values|items)\(\[.*\]\)")
# The encoder writes these itself.
_ENCODABLE = (type(None), datetime.date, datetime.time, datetime.timedelta)


def to_json(value: Any, *, strict: bool = False) -> bytes:
    """Raises `ValueError` for a value that is too large or too deep. Bytes become base64.

    A part that JSON cannot hold becomes its `repr`, or null for NaN. With `strict` it raises as well.
    """
    room = MAX_VALUE_BYTES

    def plain(part: Any) -> Any:
        nonlocal room
        room -= PART_BYTES
        if room < 0:
            raise ValueError("it is too large")
        if isinstance(part, str) and _COROUTINE.fullmatch(part):
            raise ValueError("it holds a call that lacks `await`")
        if strict and isinstance(part, str) and _UNLISTED.fullmatch(part):
            raise ValueError(f"{part[:40]} is no list, so put it in `list()`")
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
        if isinstance(part, float) and math.isfinite(part):
            return part
        if isinstance(part, decimal.Decimal) and part.is_finite():
            room -= len(str(part))
            return part
        if isinstance(part, BaseException):
            return plain(str(part))
        # An instance of a class that the script defined arrives with its attributes.
        if hasattr(part, "attributes"):
            return plain(part.attributes)
        if strict:
            raise ValueError(f"JSON cannot hold {repr(part)[:80]}")
        return None if isinstance(part, float | decimal.Decimal) else plain(repr(part))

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
