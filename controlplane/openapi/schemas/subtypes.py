"""Finds the subtypes of a schema that has a discriminator but does not list its alternatives.

Such a parent names its subtypes in `mapping`, or not at all: they point at it through `allOf`. This module
writes the `anyOf` that the document left out, with one alternative for what each subtype adds. A last
alternative takes every other value of the discriminator, since documents often misname these values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from controlplane.openapi.schemas import keywords
from controlplane.openapi.source.document import Broken, Document, Json, mapping, sequence, text

# The key by which a schema that this module wrote is known.
MARK = "x-toolway-subtypes"
# Some model APIs want a type on each alternative. With more subtypes, the types alone would fill the budget.
MAX_TYPED = 32

# An alternative holds only what its subtype adds, so it cannot judge which properties are undeclared.
_NOT_COPIED = {
    "$ref",
    "$dynamicRef",
    "type",
    "allOf",
    "discriminator",
    "additionalProperties",
    "unevaluatedProperties",
}
_VALUE_EXTENSIONS = ("x-ms-discriminator-value", "x-discriminator-value")

# Gives the schemas that `$ref` and `allOf` join to one schema, itself included.
Flatten = Callable[[Any], list[Json]]


class _Subtype(NamedTuple):
    schema: Json
    # Its keys in `mapping`, or else none.
    mapped: list[str]
    name: str
    parts: list[Json]


class _Family:
    """All the subtypes of one parent."""

    def __init__(self, members: dict[int, _Subtype]) -> None:
        # By the id of their schema.
        self.members = members
        # By the id of each schema that they are made of.
        self.heirs: dict[int, list[_Subtype]] = defaultdict(list)
        for member in members.values():
            for part in member.parts:
                self.heirs[id(part)].append(member)


class Subtypes:
    def __init__(self, document: Document, flatten: Flatten) -> None:
        self._document, self._flatten = document, flatten
        self._families: dict[int, _Family] = {}
        self._unions: dict[tuple[int, ...], Json] = {}

    def union(self, parent: Json, parts: list[Json]) -> Json:
        """The alternatives of a schema that is made of `parts`, of which `parent` has the discriminator.

        The result is empty if no subtype extends that schema any further.
        """
        if "oneOf" in parent or "anyOf" in parent or not _property_name(parent):
            return {}
        family, own = self._family(parent), set(map(id, parts))
        present = [family.members[id(part)] for part in parts if id(part) in family.members]
        key = (id(parent), *(id(each.schema) for each in present))
        if key not in self._unions:
            ancestors = set(key[1:])
            near = min((family.heirs[each] for each in ancestors), key=len, default=family.members.values())
            self._document.spend(len(near))
            below = [e for e in near if id(e.schema) not in own and ancestors.issubset(map(id, e.parts))]
            inherited = [part for each in present for part in each.parts] + self._flatten(parent)
            self._unions[key] = self._write(_property_name(parent), below, inherited) if below else {}
        return self._unions[key]

    def _write(self, name: str, subtypes: list[_Subtype], inherited: list[Json]) -> Json:
        declared, shared = self._property(name, inherited), set(map(id, inherited))
        types, allowed = keywords.types_of(declared), _values(declared)
        typed = {"type": "object"} if len(subtypes) <= MAX_TYPED else {}
        branches: list[Json] = []
        claimed: list[Any] = []
        for subtype in subtypes:
            added = [part for part in subtype.parts if id(part) not in shared]
            spelled = subtype.mapped or _stated_values(subtype.schema) or _values(self._property(name, added))
            values = keywords.common_values([spelled or [_implied_value(subtype.name, allowed)]], types)
            claimed += values
            tag = {"title": subtype.name, "properties": {name: {"enum": values}}}
            if allowed and not any(value in allowed for value in values):
                # No value that the parent allows would select it, so its fields are offered for any.
                del tag["properties"]
            branches.append({"allOf": [tag | typed, *map(_copy, added)]})
        other = {"title": f"Any other {name}", "properties": {name: {"not": {"enum": claimed}}}} | typed
        listed = {"propertyName": name, "mapping": dict.fromkeys(map(text, allowed or claimed), "")}
        return {"type": "object", "anyOf": [*branches, other], "discriminator": listed, MARK: True}

    def _property(self, name: str, parts: Iterable[Json]) -> list[Json]:
        sources = (mapping(part.get("properties")).get(name) for part in parts)
        return [part for source in sources for part in self._flatten(source)]

    def _family(self, parent: Json) -> _Family:
        if id(parent) not in self._families:
            found: dict[int, _Subtype] = {}
            for value, target in mapping(mapping(parent["discriminator"]).get("mapping")).items():
                if schema := self._mapped(text(target)):
                    name = text(target).rpartition("/")[2]
                    found.setdefault(id(schema), _Subtype(schema, [], name, self._flatten(schema)))
                    found[id(schema)].mapped.append(value)
            for each in self._heirs.get(id(parent), ()):
                found.setdefault(id(each.schema), each)
            ancestors = set(map(id, self._flatten(parent)))
            self._families[id(parent)] = _Family(
                {key: each for key, each in found.items() if key not in ancestors}
            )
        return self._families[id(parent)]

    def _mapped(self, target: str) -> Json:
        """A value of `mapping` is a schema's name or a reference."""
        with suppress(Broken):
            return mapping(self._document.schemas.get(target) or (target and self._document.target(target)))
        return {}

    @cached_property
    def _heirs(self) -> dict[int, list[_Subtype]]:
        """The named schemas that extend each schema with a discriminator, directly or through others."""
        heirs = defaultdict(list)
        for name, schema in self._document.schemas.items():
            parts = (
                self._flatten(schema)
                if type(schema) is dict and ("allOf" in schema or "$ref" in schema)
                else []
            )
            # A bare `$ref` is another name for its target, and no subtype of it.
            if parts and any(sequence(part.get("allOf")) for part in parts):
                own = next(part for part in parts if "$ref" not in part or "allOf" in part)
                for part in parts:
                    if "discriminator" in part:
                        heirs[id(part)].append(_Subtype(own, [], name, parts))
        return heirs


def _property_name(parent: Json) -> str:
    """In Swagger, the discriminator is the property's name alone."""
    discriminator = parent["discriminator"]
    return text(mapping(discriminator).get("propertyName", discriminator))


def _values(parts: list[Json]) -> list[Any]:
    return next((values for part in parts if (values := keywords.values_of(part))), [])


def _stated_values(schema: Json) -> list[Any]:
    return [schema[key] for key in _VALUE_EXTENSIONS if key in schema][:1]


def _implied_value(name: str, allowed: list[Any]) -> Any:
    """A subtype is selected by its name, which the parent's `enum` may spell in another case."""
    return next((value for value in allowed if text(value).lower() == name.lower()), name)


def _copy(part: Json) -> Json:
    return {key: value for key, value in part.items() if key not in _NOT_COPIED}
