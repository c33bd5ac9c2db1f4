"""Finds the fields of a request body that its schema lacks.

Most backends ignore such a field and report success, so a misspelt one changes nothing. The field is still
sent, because documents often lag behind their API, and the result gets a note.
"""

from collections.abc import Collection
from typing import Any

from toolway.arguments.coercion import parts_of
from toolway.arguments.reading import Json
from toolway.catalog.plan import BODY
from toolway.errors import nearest

# What one note names. More would crowd the model's context and help no further.
MAX_NAMED_FIELDS = 8
MAX_NAME_CHARACTERS = 64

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
        self._look(body, self._root, BODY, found)
        if not found:
            return ""
        lines = "".join(f"\n- {path}.{advice}" for path, advice in found.items())
        return f"These fields were sent, but the schema lacks them, so the API may have ignored them:{lines}"

    def _look(self, value: Any, schemas: list[Json], path: str, found: dict[str, str]) -> None:
        if type(value) is list:
            if items := self._shape(schemas).items:
                for item in value:
                    self._look(item, items, f"{path}[]", found)
        elif type(value) is dict:
            shape = self._shape(schemas)
            for name, member in value.items():
                inner = shape.properties.get(name)
                if inner is None and shape.is_complete:
                    name = name[:MAX_NAME_CHARACTERS]
                    if len(found) < MAX_NAMED_FIELDS and f"{path}.{name}" not in found:
                        found[f"{path}.{name}"] = nearest(name, shape.properties)
                elif type(member) in (dict, list) and (inner := inner or shape.others):
                    self._look(member, inner, f"{path}.{name[:MAX_NAME_CHARACTERS]}", found)

    def _shape(self, schemas: list[Json]) -> _Shape:
        key = frozenset(map(id, schemas))
        if key not in self._shapes:
            self._shapes[key] = _Shape(list(parts_of(schemas, self._definitions)))
        return self._shapes[key]
