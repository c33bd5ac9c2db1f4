"""The keywords of a schema that hold plain values: their repair, and their merging under `allOf`.

A keyword that makes no sense is dropped, since that only lets more through.
"""

import math
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from controlplane.openapi.source.document import Json, flag, sequence
from toolway.catalog.patterns import for_javascript
from toolway.catalog.schemas import MAX_PATTERN_CHARACTERS, TYPE_NAMES

_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_COUNTS = ("Length", "Items", "Properties")
_LOWER = {"minimum", "exclusiveMinimum", *(f"min{what}" for what in _COUNTS)}
_UPPER = {"maximum", "exclusiveMaximum", *(f"max{what}" for what in _COUNTS)}
_LABELS = ("format", "contentMediaType", "contentEncoding")
KEYWORDS = {"type", "enum", "const", "pattern", "multipleOf", "uniqueItems", *_LOWER, *_UPPER, *_LABELS}

NO_VALUE: Any = object()


def types_of(parts: Sequence[Json]) -> list[str]:
    """The types that every part admits, or none for any type."""
    common: list[str] | None = None
    for part in parts:
        given = part.get("type")
        names = [given] if type(given) is str else ["null" if n is None else n for n in sequence(given)]
        own = [TYPE_NAMES.get(str(name).lower(), "") for name in names]
        if own and all(own):
            common = own if common is None else [name for name in (*common, *own) if _both(name, common, own)]
    return list(dict.fromkeys(common or ()))


def _both(name: str, one: list[str], other: list[str]) -> bool:
    return admits(one, name) and admits(other, name)


def admits(types: Sequence[str], name: str) -> bool:
    return not types or name in types or (name == "integer" and "number" in types)


def are_distinct(type_lists: Sequence[Sequence[str]]) -> bool:
    """Whether no value can be of a type in two of the lists."""
    names = [name for types in type_lists for name in {each.replace("integer", "number") for each in types}]
    return all(type_lists) and len(set(names)) == len(names)


def retyped(value: Any, types: Sequence[str]) -> Any:
    """`value` as one of `types`, such as 5 for "5", or `NO_VALUE`."""
    if admits(types, _TYPE_OF[type(value)]):
        return value
    if type(value) is float and value.is_integer() and "integer" in types:
        return int(value)
    if type(value) in (int, float, bool) and "string" in types:
        return msgspec.json.encode(value).decode()
    if type(value) is str:
        with suppress(msgspec.DecodeError, RecursionError):
            parsed = msgspec.json.decode(value.lower() if "boolean" in types else value)
            if admits(types, _TYPE_OF[type(parsed)]):
                return parsed
    return NO_VALUE


@lru_cache(maxsize=4096)
def usable_pattern(given: str) -> str | None:
    """A spelling that runs in linear time here, and that clients in Python and JavaScript can compile."""
    if len(given) > MAX_PATTERN_CHARACTERS or re.fullmatch(r"/.*/[a-z]*", given):
        return None
    if (pattern := for_javascript(given)) is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
        jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions())
    except (re.error, ValueError, OverflowError, RecursionError):
        return None
    return pattern


def merge_bounds(part: Json, into: Json) -> None:
    for keyword, given in part.items():
        if keyword not in _LOWER and keyword not in _UPPER:
            continue
        bound = retyped(given, ["number"])
        if bound is NO_VALUE or not abs(bound) < 1e300:
            continue
        bound = int(bound) if abs(bound) < 2**63 and bound == int(bound) else bound
        if keyword.endswith(_COUNTS) and (bound < 0 or type(bound) is not int):
            continue
        if keyword in ("minimum", "maximum") and flag(part.get(f"exclusive{keyword.title()}")):
            keyword = f"exclusive{keyword.title()}"
        into[keyword] = (max if keyword in _LOWER else min)(bound, into.get(keyword, bound))


def values_of(part: Json) -> list[Any]:
    return [part["const"]] if "const" in part else sequence(part.get("enum"))


def common_values(lists: Sequence[list[Any]], types: Sequence[str]) -> list[Any]:
    """The values that every list has. One that is of none of the types is converted if it can be."""
    common: dict[bytes, Any] | None = None
    for values in lists:
        fitted = (value if (other := retyped(value, types)) is NO_VALUE else other for value in values)
        own = {msgspec.json.encode(value): value for value in fitted}
        common = own if common is None else {key: value for key, value in common.items() if key in own}
    return list((common or {}).values())


def type_of(value: Any) -> str:
    return _TYPE_OF[type(value)]


def merge_labels(part: Json, into: Json) -> None:
    for keyword in _LABELS:
        if type(label := part.get(keyword)) is str and label:
            into.setdefault(keyword, label)
    if part.get("type") == "file":
        into["format"] = "binary"
    if flag(part.get("uniqueItems")):
        into["uniqueItems"] = True


def step_of(part: Json) -> float | None:
    step = part.get("multipleOf")
    return step if isinstance(step, int | float) and step is not True and 0 < step < math.inf else None
