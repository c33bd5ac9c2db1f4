"""Puts right what models often get wrong, where a schema leaves only one reading."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import jsonschema_rs
import msgspec

from toolway.arguments import reading
from toolway.arguments.reading import Json
from toolway.caching import remember
from toolway.numbers import as_integer, is_whole

LINEAR_TIME = jsonschema_rs.RegexOptions()
# Bounds what one tool remembers of its schema. What was dropped is worked out again.
MAX_PLACES = 1024
_may_be_json = re.compile(r"\s*([-0-9\[{]|true|false)").match
_COMPOSITIONS = ("allOf", "anyOf", "oneOf")


class _Place:
    """What the schemas that may apply to a value allow. It is worked out once, and not for each item."""

    def __init__(self, schemas: list[Json], definitions: Json) -> None:
        self.parts = list(parts_of(schemas, definitions))
        self.takes_strings = any(_admits(schema, "string", definitions) for schema in schemas)
        self.takes_fractions = any(_admits(schema, "number", definitions) for schema in schemas)
        self.prefix_length = max(len(part.get("prefixItems", ())) for part in self.parts)
        self.names = {name for part in self.parts for name in part.get("properties", ())}
        self.has_patterns = any("patternProperties" in part for part in self.parts)
        # By index, by name, or by None for the names that no schema lists.
        self.members: dict[int | str | None, _Place | None] = {}


class Mender:
    def __init__(self, schema: Json, definitions: Json) -> None:
        self._definitions = definitions
        self._places: dict[frozenset[int], _Place] = {}
        self._root = [schema]

    def mend(self, value: Any, *, parse: bool) -> Any:
        """Writes 12.0 as 12 where only an integer may stand. `parse` reads JSON in misplaced strings."""
        return self._mend(value, self._place(self._root), parse)

    def _place(self, schemas: list[Json]) -> _Place | None:
        if not schemas:
            return None
        key = frozenset(map(id, schemas))
        return self._places.get(key) or remember(
            self._places, key, _Place(schemas, self._definitions), MAX_PLACES
        )

    def _inner(self, place: _Place, step: int | str) -> _Place | None:
        if isinstance(step, str) and place.has_patterns:
            return self._place(_of_property(place.parts, step))
        key = step if isinstance(step, int) or step in place.names else None
        if key not in place.members:
            schemas = (
                _of_item(place.parts, step) if isinstance(step, int) else _of_property(place.parts, step)
            )
            place.members[key] = self._place(schemas)
        return place.members[key]

    def _mend(self, value: Any, place: _Place | None, parse: bool) -> Any:
        if place is None:
            return value
        if type(value) is str:
            if not parse or place.takes_strings or not _may_be_json(value):
                return value
            with suppress(msgspec.DecodeError, UnicodeError):
                parsed = reading.parse(value.encode())[0]
                value = value if parsed is None or type(parsed) is str else parsed
        kind = type(value)
        if kind is float or kind is Decimal:
            return as_integer(value) if not place.takes_fractions and is_whole(value) else value
        if kind is list:
            places = [self._inner(place, at) for at in range(place.prefix_length + 1)]
            return [
                item if type(item) is int else self._mend(item, each, parse)
                for item, each in zip(value, chain(places, repeat(places[-1])), strict=False)
            ]
        if kind is dict:
            return {key: self._mend(inner, self._inner(place, key), parse) for key, inner in value.items()}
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
        own = [schema for pattern, schema in patterns.items() if matches(pattern, key)]
        own += [part["properties"][key]] if key in part.get("properties", ()) else []
        found += own or [part.get("additionalProperties")]
    return [schema for schema in found if type(schema) is dict]


def matches(pattern: str, text: str) -> bool:
    return _matcher(pattern).is_valid(text)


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
