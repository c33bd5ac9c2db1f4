"""Finds the fields of a request body that its schema lacks.

Most backends ignore such a field and report success, so a misspelt one changes nothing. The field is still
sent, because documents often lag behind their API, and the result gets a note.
"""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from toolway.arguments.coercion import parts_of
from toolway.arguments.reading import Json
from toolway.catalog.plan import BODY
from toolway.errors import nearest

# What one note names. More would crowd the model's context and help no further.
MAX_NAMED_FIELDS = 8
MAX_NAME_CHARACTERS = 64
# The fields and items of one body that are looked at, so that a large body cannot delay other calls.
MAX_MEMBERS = 2_000

# A schema with none of these says nothing of an object's fields, as when the size budget cut it.
_TELLING = frozenset(("type", "properties", "required", "enum", "$ref", "allOf", "anyOf", "oneOf"))


class _Shape:
    """What the schemas that may apply to one value say of its members."""

    def __init__(self, parts: list[Json]) -> None:
        self.properties: dict[str, list[Json]] = {}
        for part in parts:
            for name, schema in part.get("properties", {}).items():
                self.properties.setdefault(name, []).append(schema)
            for name in part.get("required", ()):
                self.properties.setdefault(name, [])
        self.others = [each for part in parts if type(each := part.get("additionalProperties")) is dict]
        self.items = [part["items"] for part in parts if "items" in part and "prefixItems" not in part]
        self.is_complete = any("properties" in part for part in parts) and not any(map(_is_open, parts))


def _is_open(part: Json) -> bool:
    takes_others = part.get("additionalProperties", part.get("unevaluatedProperties", False)) is not False
    has_conditions = "then" in part or "else" in part or "dependentSchemas" in part
    return takes_others or has_conditions or "patternProperties" in part or _TELLING.isdisjoint(part)


class Fields:
    def __init__(self, schema: Json, definitions: Json, fixed: Collection[str]) -> None:
        """`fixed` names the fields that the config adds, which the schema does not list."""
        self._root, self._definitions, self._fixed = [schema], definitions, fixed
        self._shapes: dict[frozenset[int], _Shape] = {}

    def note(self, body: Any) -> str:
        """Empty if the schema knows every field."""
        if self._fixed and type(body) is dict:
            body = {name: value for name, value in body.items() if name not in self._fixed}
        found: dict[str, str] = {}
        for path, name, known in self._unknown(body):
            if f"{path}.{name}" not in found:
                found[f"{path}.{name}"] = nearest(name, known)
            if len(found) == MAX_NAMED_FIELDS:
                break
        if not found:
            return ""
        lines = "".join(f"\n- {path}.{advice}" for path, advice in found.items())
        return f"These fields were sent, but the schema lacks them, so the API may have ignored them:{lines}"

    def _unknown(self, body: Any) -> Iterator[tuple[str, str, Collection[str]]]:
        """The place and name of each such field, shallow ones first, with the names known there."""
        waiting, left = [(body, self._root, BODY)], MAX_MEMBERS
        for value, schemas, path in waiting:
            shape = self._shape(schemas)
            if type(value) is list and shape.items:
                waiting += [(item, shape.items, f"{path}[]") for item in value[: left // 2]]
            elif type(value) is dict:
                for name, member in islice(value.items(), left):
                    inner = shape.properties.get(name)
                    if inner is None and shape.is_complete:
                        yield path, name[:MAX_NAME_CHARACTERS], shape.properties
                    elif type(member) in (dict, list) and (inner := inner or shape.others):
                        waiting.append((member, inner, f"{path}.{name[:MAX_NAME_CHARACTERS]}"))
            else:
                continue
            # A long list leaves half of the allowance for the fields of its items.
            left = max(left - len(value), left // 2 if type(value) is list else 0)
            if not left:
                return

    def _shape(self, schemas: list[Json]) -> _Shape:
        key = frozenset(map(id, schemas))
        if key not in self._shapes:
            self._shapes[key] = _Shape(list(parts_of(schemas, self._definitions)))
        return self._shapes[key]
