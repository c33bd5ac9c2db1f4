"""A document's schemas as a graph of JSON Schema 2020-12 nodes, whichever dialect they were written in.

A node is the conjunction of the schemas that `$ref` and `allOf` join, merged into one. Nodes are
shared and their children are found on first use, so a cycle costs nothing and neither does a part
that no tool has room for. What a schema says of one place of use, such as its description, is a `Use`.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from controlplane.openapi.schemas import keywords
from controlplane.openapi.schemas.keywords import NO_VALUE
from controlplane.openapi.schemas.subtypes import MARK, Subtypes
from controlplane.openapi.source.document import Broken, Document, Json, flag, mapping, sequence, text
from toolway.catalog.media_types import kind_of

# The schemas that `$ref` and `allOf` may join into one. Real ones join about ten; the rest are ignored.
MAX_PARTS = 256
# Bounds the search for a schema that is its own alternative. Past it, it is taken to be one.
MAX_ALTERNATIONS = 256

_UNIONS = ("anyOf", "oneOf")
_SINGLE = (
    *("propertyNames", "contains", "not", "if", "then", "else"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
_STRUCTURE = {
    *keywords.KEYWORDS,
    *_UNIONS,
    *_SINGLE,
    *("properties", "additionalProperties", "patternProperties", "required", "discriminator"),
    *("dependentRequired", "dependentSchemas", "items", "prefixItems"),
}
_NESTING = _STRUCTURE - keywords.KEYWORDS
_SITE = {"$ref", "description", "title", "summary", "nullable", "x-nullable", "readOnly", "writeOnly", "xml"}
_OPENERS = ("discriminator", *_UNIONS)
_NOTHING: Json = {"not": {}}
_NULL: Json = {"type": "null"}

# A keyword, the name or position under it, and the schema there.
Child = tuple[str, str | int | None, "Use"]


class Use:
    """A schema at one place."""

    __slots__ = ("broken", "default", "deprecated", "description", "example", "name", "node", "parts")

    def __init__(self, node: "Node", parts: list[Json], name: str, broken: str) -> None:
        self.node, self.parts = node, parts
        # The name under which the document keeps it.
        self.name = name
        # Why one of its `$ref`s could not be followed.
        self.broken = broken
        self.description, self.deprecated = "", False
        self.default = self.example = NO_VALUE
        for part in reversed(parts):
            self.description = text(part.get("description")) or self.description
            self.deprecated |= part.get("deprecated") is True
            self.default = part.get("default", self.default)
            self.example = next(iter(sequence(part.get("examples"))), part.get("example", self.example))

    def first(self, keyword: str) -> Any:
        return next((part[keyword] for part in self.parts if keyword in part), None)


class Schemas:
    """With `replies`, the schemas describe what a backend sends. Otherwise, what it takes."""

    def __init__(self, document: Document, *, replies: bool = False) -> None:
        self._document = document
        self.unsent = "writeOnly" if replies else "readOnly"
        # A use holds on to its sources, so that their ids are not given out again.
        self._uses: dict[tuple[int, ...], tuple[Use, tuple[Any, ...]]] = {}
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._subtypes = None if replies else Subtypes(document, self._parts_of)

    def use(self, *sources: Any) -> Use:
        """The schema that holds where all of `sources` do."""
        key = tuple(map(id, sources))
        self._document.spend(1)
        if key not in self._uses:
            parts, name, broken = self._flatten(sources)
            self._document.spend(len(parts))
            nullable = any(flag(part.get("nullable") or part.get("x-nullable")) for part in parts)
            structure = [part for part in parts if not _STRUCTURE.isdisjoint(part)]
            if self._subtypes and (parents := [part for part in structure if "discriminator" in part]):
                structure += filter(None, (self._subtypes.union(parent, parts) for parent in parents))
            partial = bool(broken) or len(parts) >= MAX_PARTS
            identity = (nullable, partial, *map(id, structure))
            if identity not in self._nodes:
                lists = (sequence(part.get(key)) for part in structure for key in ("enum", "required"))
                self._document.spend(sum(map(len, lists)))
                self._nodes[identity] = Node(self, structure, name, nullable=nullable, partial=partial)
            self._uses[key] = Use(self._nodes[identity], parts, name, broken), sources
        return self._uses[key][0]

    def _parts_of(self, source: Any) -> list[Json]:
        parts = self._flatten([source])[0]
        self._document.spend(len(parts))
        return parts

    def _flatten(self, sources: Iterable[Any]) -> tuple[list[Json], str, str]:
        parts: list[Json] = []
        waiting, seen, name, broken = list(sources)[::-1], set(), "", ""
        while waiting and len(parts) < MAX_PARTS:
            part = waiting.pop()
            part = _NOTHING if part is False else part
            if type(part) is not dict or id(part) in seen:
                continue
            seen.add(id(part))
            reference = part.get("$ref") or part.get("$dynamicRef")
            if type(reference) is str and not self._document.has_json_schema:
                part = {key: value for key, value in part.items() if key in _SITE}
            parts.append(part)
            waiting += reversed(sequence(part.get("allOf")))
            if type(reference) is str:
                name = name or _name_in(reference)
                try:
                    waiting.append(self._document.target(reference))
                except Broken as error:
                    broken = str(error)
        return parts, name, broken


def _name_in(reference: str) -> str:
    file, _, pointer = reference.partition("#")
    return pointer.rpartition("/")[2] or file.rpartition("/")[2].partition(".")[0]


class Node:
    def __init__(
        self, schemas: Schemas, parts: list[Json], name: str, *, nullable: bool, partial: bool
    ) -> None:
        self._schemas, self._parts, self.name, self.nullable = schemas, parts, name, nullable
        # It lets through something that the document refuses.
        self.loose = partial
        # What the model should know and the keywords cannot say.
        self.note = ""
        self.types = keywords.types_of(parts)
        self.keywords: Json = {}
        # Constraints that cannot share one object with the rest, such as a second pattern.
        self._others: list[Json] = []
        self._item_values: Json | None = None
        for part in parts:
            keywords.merge_bounds(part, self.keywords)
            keywords.merge_labels(part, self.keywords)
            if step := keywords.step_of(part):
                self._add("multipleOf", step)
            if type(pattern := part.get("pattern")) is str:
                if (usable := keywords.usable_pattern(pattern)) is not None:
                    self._add("pattern", usable)
                else:
                    self.loose, self.note = True, f"Must match {pattern}"
        self.values = self._common_values()
        if nullable and self.types and "null" not in self.types:
            self.types.append("null")
        if nullable and self.values and None not in self.values:
            self.values.append(None)
        self.has_subtypes = bool(parts) and MARK in parts[-1]
        self.binary = self._take_binary()
        self.is_leaf = not (self._others or self._item_values) and all(map(_NESTING.isdisjoint, parts))

    def _add(self, keyword: str, value: Any) -> None:
        if self.keywords.setdefault(keyword, value) != value:
            self._others.append({keyword: value})

    def _common_values(self) -> list[Any]:
        lists = [values for part in self._parts if (values := keywords.values_of(part))]
        if not lists:
            return []
        if self.types == ["array"] and not any(type(value) is list for value in lists[0]):
            self._item_values = {"enum": lists[0]}
            return []
        values = keywords.common_values(lists, self.types)
        if self.types:
            kinds = map(keywords.type_of, values)
            self.types += dict.fromkeys(kind for kind in kinds if not keywords.admits(self.types, kind))
        return values

    def _take_binary(self) -> bool:
        """Whether the schema stands for raw bytes. If so it is changed to ask for base64."""
        labels = self.keywords
        is_bytes = kind_of(labels.get("contentMediaType", "text/")) == "binary"
        binary = labels.get("format") == "binary" or (is_bytes and "contentEncoding" not in labels)
        if not binary or not keywords.admits(self.types, "string"):
            return False
        # Lengths count the bytes, which base64 outgrows.
        self.keywords = {"contentEncoding": "base64"}
        self.types = self.types or ["string"]
        return True

    @cached_property
    def properties(self) -> dict[str, Use]:
        """Without those that are not sent in this direction."""
        unsent = self._schemas.unsent
        return {name: use for name, use in self._declared.items() if not flag(use.first(unsent))}

    @cached_property
    def _declared(self) -> dict[str, Use]:
        sources: dict[str, list[Any]] = {}
        for part in self._parts:
            for name, source in mapping(part.get("properties")).items():
                if type(source) in (dict, bool):
                    sources.setdefault(name, []).append(source)
        return {name: self._schemas.use(*each) for name, each in sources.items()}

    @cached_property
    def required(self) -> list[str]:
        names = [text(name) for part in self._parts for name in sequence(part.get("required"))]
        # As JSON Schema draft 3 had it.
        names += [name for name, use in self._declared.items() if use.parts[:1] and _requires_itself(use)]
        return [n for n in dict.fromkeys(names) if n and (n in self.properties or n not in self._declared)]

    @cached_property
    def items(self) -> Use | None:
        sources = [part["items"] for part in self._parts if type(part.get("items")) in (dict, bool)]
        sources += [self._item_values] if self._item_values else []
        return self._schemas.use(*sources) if sources else None

    @cached_property
    def closed(self) -> bool:
        """Whether undeclared properties are refused. Where subtypes add their own, they cannot be."""
        return self._extras == [False] and not any(key in part for part in self._parts for key in _OPENERS)

    @cached_property
    def is_open(self) -> bool:
        """Whether it is meant to hold properties of any name: it says so, or it is an object without any."""
        if self.is_leaf:
            return "object" in self.types
        if self._extras or any("unevaluatedProperties" in part for part in self._parts):
            return False
        if any(part.get("additionalProperties") in (True, {}) for part in self._parts):
            return keywords.admits(self.types, "object")
        has_patterns = any(part.get("patternProperties") for part in self._parts)
        return "object" in self.types and not (self._declared or self.unions or has_patterns)

    @cached_property
    def _extras(self) -> list[Any]:
        given = [part.get("additionalProperties") for part in self._parts]
        return [False] if any(each is False for each in given) else [each for each in given if mapping(each)]

    @cached_property
    def unions(self) -> list[tuple[str, list[Use]]]:
        found = []
        own = set(map(id, self._parts))
        for part in self._parts:
            for keyword in _UNIONS:
                branches = [self._schemas.use(branch) for branch in sequence(part.get(keyword))]
                # A subtype that extends its parent is already one of the parent's alternatives.
                if branches and not any(_within(branch.node, own) for branch in branches):
                    found.append((keyword, [self._branch(source) for source in part[keyword]]))
        return found

    def _branch(self, source: Any) -> Use:
        """An alternative must not require what this schema says is never sent."""
        use = self._schemas.use(source)
        if len(self._declared) == len(self.properties):
            return use
        unsent = [
            name for name in use.node.required if name in self._declared and name not in self.properties
        ]
        marks = {name: {self._schemas.unsent: True} for name in unsent}
        return self._schemas.use(source, {"properties": marks}) if marks else use

    @cached_property
    def admitted(self) -> list[str]:
        """`types`, unless it rules out a whole alternative, as a careless `type: object` above them does."""
        for node in () if self.is_leaf or not self.types else self.alternatives():
            if node.types and not any(keywords.admits(self.types, kind) for kind in node.types):
                return []
        return self.types

    def alternatives(self) -> list["Node"]:
        """Itself and its direct alternatives."""
        return [self, *(branch.node for _, branches in self.unions for branch in branches)]

    def every_property(self) -> dict[str, Use]:
        """With those of its alternatives, where forms and replies often keep their fields."""
        nodes = () if self.is_leaf else self.alternatives()
        return {name: use for each in nodes for name, use in each.properties.items()}

    @cached_property
    def children(self) -> list[Child]:
        """Every subschema. Reading this completes `keywords`, `loose` and `note`."""
        children = self._members()
        if self._in_place and self._is_own_alternative():
            self.loose = True
            return children
        return children + self._in_place

    def _members(self) -> list[Child]:
        use, found = self._schemas.use, self.keywords
        properties = dict(self._declared if self.closed else self.properties)
        if properties or self._extras:
            undeclared = {name: use() for name in self.required if name not in properties}
            properties |= undeclared
            self.loose |= bool(undeclared and self._extras)
        children: list[Child] = [("properties", name, each) for name, each in properties.items()]
        if self.required:
            found["required"] = self.required
        patterns = {k: v for part in self._parts for k, v in mapping(part.get("patternProperties")).items()}
        usable = {key: v for k, v in patterns.items() if (key := keywords.usable_pattern(k)) is not None}
        children += [("patternProperties", pattern, use(source)) for pattern, source in usable.items()]
        if len(usable) < len(patterns):
            self.loose = True
        elif self.closed:
            found["additionalProperties"] = False
        elif self._extras and self._extras != [False]:
            children.append(("additionalProperties", None, use(*self._extras)))
        # Merged parts see each other's properties, which on their own they would count as undeclared.
        self.loose |= bool(self._extras) and (
            len(self._parts) > 1 or (False in self._extras and not self.closed)
        )
        prefix = max((sequence(part.get("prefixItems")) for part in self._parts), key=len, default=[])
        children += [("prefixItems", at, use(source)) for at, source in enumerate(prefix)]
        if self.items:
            children.append(("items", None, self.items))
        for part in self._parts:
            for keyword in ("propertyNames", "unevaluatedProperties", "unevaluatedItems"):
                if type(part.get(keyword)) in (dict, bool):
                    children.append((keyword, None, use(part[keyword])))
            for name, others in mapping(part.get("dependentRequired")).items():
                found.setdefault("dependentRequired", {})[name] = sorted(set(map(text, sequence(others))))
            self._note_discriminator(mapping(part.get("discriminator")))
        return children + self._contains()

    def _contains(self) -> list[Child]:
        holders = [part for part in self._parts if type(part.get("contains")) is dict]
        if not holders:
            return []
        self.loose |= len(holders) > 1
        for keyword in ("minContains", "maxContains"):
            if type(count := holders[0].get(keyword)) is int and count >= 0:
                self.keywords[keyword] = count
        return [("contains", None, self._schemas.use(holders[0]["contains"]))]

    def _note_discriminator(self, discriminator: Json) -> None:
        if names := mapping(discriminator.get("mapping")):
            self.note = f"{text(discriminator.get('propertyName'))} is one of: {', '.join(names)}."

    @cached_property
    def _in_place(self) -> list[Child]:
        """The subschemas that apply to the value itself, not to a member of it."""
        use, others = self._schemas.use, list(self._others)
        children: list[Child] = []
        for number, (keyword, branches) in enumerate(self.unions):
            if number:
                others.append({"anyOf": [{"allOf": branch.parts[:1]} for branch in branches]})
                self.loose |= keyword == "oneOf"
                continue
            if keyword == "oneOf" and not self._exclusive(branches):
                keyword = "anyOf"
                self.loose |= not keywords.are_distinct([branch.node.types for branch in branches])
            self.loose |= self.admitted != self.types
            branches = [*branches, use(_NULL)] if self.nullable else branches
            children += [(keyword, at, branch) for at, branch in enumerate(branches)]
        for keywords_of_one in (("not",), ("if", "then", "else")):
            holders = [part for part in self._parts if type(part.get(keywords_of_one[0])) in (dict, bool)]
            for part in holders[:1] if not self.nullable else ():
                children += [(key, None, use(part[key])) for key in keywords_of_one if key in part]
            self.loose |= len(holders) > (not self.nullable)
        for part in self._parts:
            dependents = mapping(part.get("dependentSchemas")).items()
            children += [("dependentSchemas", name, use(source)) for name, source in dependents]
        wrapped = (use(other | {"nullable": self.nullable}) for other in others)
        return children + [("allOf", at, other) for at, other in enumerate(wrapped)]

    def _exclusive(self, branches: list[Use]) -> bool:
        """Most documents write `oneOf` for alternatives that overlap, and would refuse every value.

        It is kept where each alternative requires something that no other does.
        """
        if self.nullable or len(branches) > 16 or any("discriminator" in part for part in self._parts):
            return False
        required = [set(branch.node.required) for branch in branches]
        return not any(one <= other for one in required for other in required if one is not other)

    def _is_own_alternative(self) -> bool:
        """Such a schema would send a validator round in circles."""
        waiting, seen = [self], set[Node]()
        while waiting and len(seen) < MAX_ALTERNATIONS:
            for _, _, child in waiting.pop()._in_place:
                if child.node is self:
                    return True
                if not child.node.is_leaf and child.node not in seen and child.node._in_place:
                    seen.add(child.node)
                    waiting.append(child.node)
        return bool(waiting)


def _requires_itself(use: Use) -> bool:
    return use.parts[0].get("required") is True


def _within(branch: Node, parts: set[int]) -> bool:
    return bool(branch._parts) and parts.issuperset(map(id, branch._parts))
