"""Puts right what models often get wrong, where a schema leaves only one reading."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from toolway.arguments import reading
from toolway.arguments.reading import Json

LINEAR_TIME = jsonschema_rs.RegexOptions()
_COMPOSITIONS = ("allOf", "anyOf", "oneOf")


def mend(value: Any, schemas: list[Json], definitions: Json, *, parse: bool) -> Any:
    """Parses JSON strings where no string may stand, and writes 12.0 as 12 where only an integer may.

    `schemas` are those that may apply to the value.
    """
    if not schemas or type(value) not in (str, float, list, dict):
        return value
    if type(value) is str:
        if not parse or any(_admits(schema, "string", definitions) for schema in schemas):
            return value
        with suppress(msgspec.DecodeError, UnicodeError):
            parsed = reading.parse(value.encode())[0]
            value = value if parsed is None or type(parsed) is str else parsed
    if type(value) is float:
        is_whole = value.is_integer() and not any(_admits(each, "number", definitions) for each in schemas)
        return int(value) if is_whole else value
    parts = list(parts_of(schemas, definitions))
    if type(value) is list:
        return [mend(item, _of_item(parts, at), definitions, parse=parse) for at, item in enumerate(value)]
    if type(value) is dict:
        return {
            key: mend(inner, _of_property(parts, key), definitions, parse=parse)
            for key, inner in value.items()
        }
    return value


def parts_of(schemas: list[Json], definitions: Json) -> Iterator[Json]:
    waiting, seen = list(schemas), set()
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen.add(id(part))
            yield part
            waiting += [branch for keyword in _COMPOSITIONS for branch in part.get(keyword, ())]
            waiting += [definitions[part["$ref"].rpartition("/")[2]]] if "$ref" in part else []


def _of_item(parts: list[Json], at: int) -> list[Json]:
    found = (
        part["prefixItems"][at] if at < len(part.get("prefixItems", ())) else part.get("items")
        for part in parts
    )
    return [schema for schema in found if schema]


def _of_property(parts: list[Json], key: str) -> list[Json]:
    found = []
    for part in parts:
        patterns = part.get("patternProperties", {})
        own = [schema for pattern, schema in patterns.items() if _matcher(pattern).is_valid(key)]
        own += [part["properties"][key]] if key in part.get("properties", ()) else []
        found += own or [part.get("additionalProperties")]
    return [schema for schema in found if type(schema) is dict]


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=LINEAR_TIME)


def _admits(schema: Json, kind: str, definitions: Json) -> bool:
    """Whether some string, or some number with a fraction, could be valid."""
    types = schema.get("type", kind)
    if kind != types and (type(types) is str or kind not in types):
        return False
    if "enum" in schema:
        return any(type(value) is (str if kind == "string" else float) for value in schema["enum"])
    if "$ref" in schema:
        return _admits(definitions[schema["$ref"].rpartition("/")[2]], kind, definitions)
    branches = schema.get("anyOf") or schema.get("oneOf")
    return not branches or any(_admits(branch, kind, definitions) for branch in branches)
