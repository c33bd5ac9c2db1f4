"""Arguments that a condition would read one way, and an MCP server another.

Go's and C#'s decoders take a key in any case, and pydantic takes "true" for true and "7" for 7.
"""

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from toolway.catalog import Tool
from toolway.numbers import is_whole

# What a condition reads of a value: some fields, or one of these three.
PRESENCE, SIZE, WHOLE = range(3)
Reads = int | dict[str, "Reads"]

# Ends a schema that refers to itself. Anything deeper is taken to fit.
MAX_SCHEMA_STEPS = 24
_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def other_case(value: Any, reads: Reads, words: frozenset[str]) -> str | None:
    """A field that is read, given in another case. Within a value that is read whole, any of `words`."""
    if reads == WHOLE and isinstance(value, dict | list):
        others = {key.casefold() for key in _keys(value) if key not in words}
        return next((word for word in words if word.casefold() in others), None)
    if not (isinstance(reads, dict) and isinstance(value, dict)):
        return None
    others = {key.casefold() for key in value if key not in reads}
    for key, inner in reads.items():
        if found := key if key.casefold() in others else other_case(value.get(key), inner, words):
            return found
    return None


def _keys(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield from value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def other_type(tool: Tool, arguments: Any, reads: Reads) -> str | None:
    """An argument that is read, and is not of the type that the tool's schema gives it."""
    schema = _schema(tool.definition)
    for name, inner in (reads if isinstance(reads, dict) else dict.fromkeys(arguments, reads)).items():
        if name in arguments and not _fits(arguments, {name: inner}, schema, schema, MAX_SCHEMA_STEPS):
            return name
    return None


@lru_cache(maxsize=1024)
def _schema(definition: bytes) -> Any:
    return msgspec.json.decode(definition).get("inputSchema")


def _fits(value: Any, reads: Reads, schema: Any, root: Any, steps: int) -> bool:
    """Types alone: the server judges the rest. Models send null for what they leave out, so that fits."""
    if value is None or reads == PRESENCE or not isinstance(schema, dict) or not steps:
        return True

    def fits(part: Any, inner: Any = value, read: Reads = reads) -> bool:
        return _fits(inner, read, part, root, steps - 1)

    if not _is_a(value, schema.get("type")) or not all(map(fits, _list(schema.get("allOf")))):
        return False
    if (branches := _list(schema.get("anyOf") or schema.get("oneOf"))) and not any(map(fits, branches)):
        return False
    if "$ref" in schema and not fits(_referent(schema["$ref"], root)):
        return False
    if isinstance(value, dict) and reads != SIZE:
        known, other = schema.get("properties"), schema.get("additionalProperties")
        fields = reads if isinstance(reads, dict) else dict.fromkeys(value, WHOLE)
        parts = known if isinstance(known, dict) else {}
        return all(fits(parts.get(key, other), value.get(key), read) for key, read in fields.items())
    if isinstance(value, list) and reads == WHOLE:
        return all(fits(schema.get("items"), item) for item in value)
    return True


def _is_a(value: Any, declared: Any) -> bool:
    names = [declared] if isinstance(declared, str) else _list(declared)
    own = "integer" if isinstance(value, float | Decimal) and is_whole(value) else _TYPES.get(type(value))
    return not names or own in names or (own == "integer" and "number" in names)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _referent(reference: Any, schema: Any) -> Any:
    for step in str(reference).split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema
