"""The outline of a JSON value: its fields, their types and the lengths of its lists."""

import re
from collections.abc import Collection
from itertools import chain, islice
from typing import Any

import msgspec
from msgspec import Raw

from toolway.shapes import ListOf, MapOf, Node, write_shape

# Bounds the work on a long list. This many of its items are looked at, spread evenly over it.
MAX_SAMPLES = 200
# Bounds the work on a wide object. The keys of a wider one are taken to be data.
MAX_FIELDS = 500
# An object with this many fields, most of which have a digit in their name, is keyed by ids or dates.
MIN_KEYS_AS_DATA = 50
# The length of a longer string is shown, so that the model can leave that field out.
LONG_STRING_CHARACTERS = 200
# Parsing takes ten times as long as scanning, so JSON larger than this is only cut into its members.
MAX_PARSED_BYTES = 16 << 10
# That scans a part once for each level above it. After this many scans of the whole, the rest is parsed.
MAX_SCANS = 4

_DIGIT = re.compile(r"\d")
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_parse = msgspec.json.Decoder(float_hook=float).decode
_cut = msgspec.json.Decoder(dict[str, Raw] | list[Raw] | str | float).decode


def outline(value: Any, room: int) -> str:
    """Any part of `value` may still be encoded. Raises `msgspec.DecodeError` for one that cannot be read."""
    scannable = MAX_SCANS * len(value) if type(value) is Raw else 0

    def opened(part: Any) -> Any:
        nonlocal scannable
        if type(part) is not Raw:
            return part
        if not MAX_PARSED_BYTES < len(part) <= scannable:
            return _parse(part)
        scannable -= len(part)
        return _cut(part)

    return write_shape([value], lambda values: _inspect([*map(opened, values)]), room)


def _are_ids(names: Collection[str]) -> bool:
    return len(names) >= MIN_KEYS_AS_DATA and 2 * sum(bool(_DIGIT.search(name)) for name in names) > len(
        names
    )


def _inspect(values: list[Any]) -> Node[list[Any]]:
    """`values` are all those found at one path, such as the `owner` of each item of a list."""
    if objects := [value for value in values if type(value) is dict]:
        fields: dict[str, list[Any]] = {}
        for one in objects:
            for name, value in islice(one.items(), MAX_FIELDS):
                fields.setdefault(name, []).append(value)
        most = max(map(len, objects))
        if most <= MAX_FIELDS and not _are_ids(fields):
            return fields
        samples = list(islice(chain.from_iterable(fields.values()), MAX_SAMPLES))
        return MapOf(samples, most, next(iter(fields)))
    if lists := [value for value in values if type(value) is list]:
        lengths = list(map(len, lists))
        least, most, step = min(lengths), max(lengths), sum(lengths) // MAX_SAMPLES + 1
        samples = list(chain.from_iterable(one[::step] for one in lists))
        return ListOf(samples, f"{least}-{most}" if least < most else str(most)) if most else "[]"
    types = "|".join(
        sorted({_TYPES[type(value)] for value in values}, key=lambda name: (name == "null", name))
    )
    longest = max((len(value) for value in values if type(value) is str), default=0)
    return f"{types} (up to {longest} characters)" if longest > LONG_STRING_CHARACTERS else types
