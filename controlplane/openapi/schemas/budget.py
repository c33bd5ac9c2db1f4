"""Writes schemas out as self-contained JSON Schema within a number of bytes.

Every schema starts as a stub that gives only its type. Steps then add to it, the most useful first,
for as long as they fit: structure near the root, then short descriptions, deeper structure, whole
descriptions. A stub accepts whatever its schema does, so a cut never refuses a valid value, except
under a keyword such as `not`, which turns looser into stricter. Those are written only if nothing was cut.

An object whose properties are not all written says `additionalProperties: true`. Some model APIs close an
object that does not say so, and the model can then send only what is listed.

The work is bounded by the budget, not by how far a schema's references reach.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from controlplane.openapi import prose
from controlplane.openapi.schemas.graph import Child, Node, Use
from controlplane.openapi.schemas.keywords import NO_VALUE, retyped
from controlplane.openapi.schemas.usefulness import most_useful
from controlplane.openapi.source.document import Json, text

# Levels of one argument that are written out. Clients recurse over a schema, some with little stack.
MAX_DEPTH = 24
BRIEF_CHARACTERS = 100
DESCRIPTION_CHARACTERS = 1_000
# A default or example that is longer than this teaches a model less than it costs.
SAMPLE_BYTES = 200
# Values that take more than this wait their turn, and are shared among the places that use them.
INLINE_VALUES_BYTES = 300
# An object with more properties may be listed in part. A narrower one is listed whole or left open.
WIDE_PROPERTIES = 100
# Choosing among properties takes a look at each, which is worth it only with this many bytes left to spend.
MIN_PARTIAL_BYTES = 2_048

_OPEN = "additionalProperties"
_OPEN_BYTES = len(f',"{_OPEN}":true')
_IN_PLACE = {"allOf", "anyOf", "oneOf"}
_NEEDS_EXACT = {"not", "if", "then", "else", "unevaluatedProperties", "unevaluatedItems"}
# A reply often breaks its own schema, and clients then discard it. So its schema only describes.
_DESCRIBES = {"properties", "items", "anyOf", "oneOf"}
# How many levels of structure come before a step at the same level.
_BRIEF_DELAY, _VALUES_DELAY, _WHOLE_DELAY = 1, 1, 5
# Of hundreds of subtypes, some in full serve a model better than a fragment of each.
_SUBTYPES_PER_TURN = 8

_encode = msgspec.json.Encoder().encode


class Rendered(NamedTuple):
    schemas: Json
    definitions: Json
    # An upper bound on the bytes of both.
    size: int
    # A larger budget would give more structure or values.
    cut: bool


class _Slot:
    """A node in one rendering."""

    __slots__ = ("body", "depth", "is_root", "name", "node", "places", "stub")

    def __init__(self, node: Node, depth: int, stub: Json, *, is_root: bool) -> None:
        self.node, self.depth, self.stub = node, depth, stub
        # It is a root, or an alternative of one, so it applies to the argument itself.
        self.is_root = is_root
        self.body: Json | None = None
        self.places: list[tuple[str, str | int | None, _Place]] = []
        # Its key in `$defs`, once a second place uses it.
        self.name = ""


class _Place:
    __slots__ = ("annotations", "key", "slot", "use")

    def __init__(self, use: Use, key: str | int | None, slot: _Slot) -> None:
        self.use, self.key, self.slot = use, key, slot
        self.annotations: Json = {}


def render(
    roots: Mapping[str, Use],
    budget: int,
    *,
    prefix: str = "",
    reply: bool = False,
    omit: Collection[str] = (),
) -> Rendered:
    """`prefix` starts the keys in `$defs`. `omit` names properties of the roots to leave out.

    Roots for which not even a stub fits are missing from the result.
    """
    return _Rendering(budget, prefix, reply, omit).run(roots)


class _Rendering:
    def __init__(self, budget: int, prefix: str, reply: bool, omit: Collection[str]) -> None:
        self._budget = self._left = budget
        self._prefix, self._reply, self._omit = prefix, reply, omit
        self._slots: dict[Node, _Slot] = {}
        self._names: set[str] = set()
        self._steps: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)
        self._turn = 0
        self._cut = self._loose = False

    def run(self, roots: Mapping[str, Use]) -> Rendered:
        places = {}
        for name, use in roots.items():
            # A root is never shared, because some clients cannot read an argument that is a `$ref`.
            slot = _Slot(
                use.node, 0, self._stub(use.node) or self._opened(_implied_type(use.node)), is_root=True
            )
            if self._spend(len(_encode(name)) + len(_encode(slot.stub)) + 2):
                self._steps[0].append((self._expand, slot))
                places[name] = self._place(use, name, slot, 0)
            else:
                self._cut = True
        while self._steps:
            self._turn = min(self._steps)
            for step, subject in self._steps[self._turn]:
                step(subject)
            del self._steps[self._turn]
        schemas = {name: self._write(place) for name, place in places.items()}
        shared = (slot for slot in self._slots.values() if slot.name and slot.body is not None)
        definitions = {slot.name: self._write_body(slot) for slot in shared}
        # Slots form cycles as their schemas do, and the collector is off while a document compiles.
        for slot in self._slots.values():
            slot.places.clear()
        return Rendered(schemas, definitions, self._budget - self._left, self._cut)

    def _spend(self, size: int) -> bool:
        fits = size <= self._left
        self._left -= size * fits
        return fits

    def _stub(self, node: Node) -> Json:
        types = node.admitted
        if not types:
            return {}
        types = [*types, "null"] if self._reply and "null" not in types else types
        stub: Json = {"type": types[0] if len(types) == 1 else types}
        if "array" in types:
            # OpenAI and Gemini refuse an array without it.
            stub["items"] = {}
        return self._opened(stub)

    def _opened(self, stub: Json) -> Json:
        return stub | {_OPEN: True} if "object" in stub.get("type", ()) and not self._reply else stub

    def _place(self, use: Use, key: str | int | None, slot: _Slot, depth: int) -> _Place:
        place = _Place(use, key, slot)
        self._steps[depth + _BRIEF_DELAY].append((self._brief, place))
        self._steps[depth + _WHOLE_DELAY].append((self._whole, place))
        return place

    def _expand(self, slot: _Slot) -> None:
        node = slot.node
        children = [] if node.is_leaf else node.children
        body = {} if self._reply else dict(node.keywords)
        if self._reply:
            children = [child for child in children if child[0] in _DESCRIBES]
        if self._omit and slot.is_root:
            children = [c for c in children if c[0] != "properties" or c[1] not in self._omit]
            body["required"] = [name for name in body.get("required", ()) if name not in self._omit]
        if node.is_open and not self._reply and _OPEN not in slot.stub:
            body[_OPEN] = True
        if self._add(slot, body, children):
            if not node.is_open and slot.stub.pop(_OPEN, None):
                self._left += _OPEN_BYTES
            return
        self._cut = True
        if len(children) > WIDE_PROPERTIES and self._left >= MIN_PARTIAL_BYTES and not self._reply:
            members = {str(key): use for keyword, key, use in children if keyword == "properties"}
            # The other half is for their values and descriptions.
            kept = most_useful(members, set(node.required), self._left // 2)
            chosen: list[Child] = [("properties", key, use) for key, use in members.items() if key in kept]
            self._add(slot, body | {_OPEN: True}, chosen)

    def _add(self, slot: _Slot, body: Json, children: list[Child]) -> bool:
        """Gives a slot its own keywords and a stub for each child, if all of that fits."""
        node, size = slot.node, len(_encode(body)) if body else 0
        # Each child takes at least this much, so a wide schema is turned down without a look at them.
        if slot.depth >= MAX_DEPTH or size + 6 * len(children) > self._left:
            return False
        stubs = [self._stub(use.node) for _, _, use in children]
        if not self._spend(size + self._cost(children, stubs)):
            return False
        slot.body = body
        self._loose |= node.loose
        for (keyword, key, use), stub in zip(children, stubs, strict=True):
            # An array's items and a schema's alternatives are no deeper, to a reader, than the schema.
            turn = self._turn + (keyword == "properties")
            if node.has_subtypes and type(key) is int:
                turn += key // _SUBTYPES_PER_TURN
            inner = self._slot(use.node, slot, stub, turn, is_root=slot.is_root and keyword in _IN_PLACE)
            slot.places.append((keyword, key, self._place(use, key, inner, turn)))
        if node.values and not self._reply:
            self._steps[self._turn + _VALUES_DELAY * _has_many_values(node)].append((self._values, slot))
        return True

    def _cost(self, children: list[Child], stubs: list[Json]) -> int:
        size = sum(len(keyword) + 6 for keyword in {child[0] for child in children})
        seen = set()
        for (_, key, use), stub in zip(children, stubs, strict=True):
            size += len(_encode(stub)) + (len(_encode(key)) + 2 if type(key) is str else 1)
            if _shareable(node := use.node):
                if node in self._slots or node in seen:
                    name = len(self._prefix) + min(len(node.name), 40) + 8
                    is_named = node in self._slots and self._slots[node].name
                    # This reference and, the first time, the earlier place's and the key in `$defs`.
                    size += name + 20 if is_named else 3 * name + 44
                seen.add(node)
        return size

    def _slot(self, node: Node, parent: _Slot, stub: Json, turn: int, *, is_root: bool) -> _Slot:
        # A schema without its omitted properties cannot stand in for the whole one elsewhere.
        is_shared = _shareable(node) and not (is_root and self._omit)
        if is_shared and (slot := self._slots.get(node)):
            if not slot.name:
                name = self._prefix + (re.sub(r"[^A-Za-z0-9_.-]", "_", node.name[-40:]) or "schema")
                slot.name = f"{name}_{len(self._names)}" if name in self._names else name
                self._names.add(slot.name)
            return slot
        slot = _Slot(node, parent.depth + 1, stub, is_root=is_root)
        if is_shared:
            self._slots[node] = slot
        self._steps[turn].append((self._expand, slot))
        return slot

    def _values(self, slot: _Slot) -> None:
        assert slot.body is not None
        values = slot.node.values
        if len(values) < self._left and self._spend(len(_encode(values)) + 8):
            slot.body["enum"] = values
            return
        self._cut = True
        if self._spend(len(_encode(values[:5])) + 12):
            slot.body["examples"] = values[:5]

    def _brief(self, place: _Place) -> None:
        if self._left > 20:
            self._describe(place, BRIEF_CHARACTERS)
            self._sample(place, "default", place.use.default)
            if place.use.deprecated and self._spend(18):
                place.annotations["deprecated"] = True

    def _whole(self, place: _Place) -> None:
        if self._left > 20:
            self._describe(place, DESCRIPTION_CHARACTERS)
            if not place.slot.node.values:
                self._sample(place, "examples", place.use.example)

    def _describe(self, place: _Place, limit: int) -> None:
        use, node = place.use, place.slot.node
        whole = use.description or _title(use, place.key)
        if node.note:
            whole = f"{whole} {node.note}".lstrip()
        old = place.annotations.get("description")
        new = whole and prose.shorten(whole, limit)
        if new and new != old and self._spend(len(_encode(new)) + (-len(_encode(old)) if old else 17)):
            place.annotations["description"] = new

    def _sample(self, place: _Place, keyword: str, value: Any) -> None:
        """A model copies these, so one that the schema would refuse is worse than none."""
        node = place.slot.node
        if value is NO_VALUE or value is None or node.binary or self._reply:
            return
        value = retyped(value, node.types)
        if value is not NO_VALUE and (not node.values or value in node.values):
            size = len(_encode(value))
            if size <= SAMPLE_BYTES and self._spend(size + 14):
                place.annotations[keyword] = [value] if keyword == "examples" else value

    def _write(self, place: _Place) -> Json:
        slot = place.slot
        if slot.name and slot.body is not None:
            return {"$ref": f"#/$defs/{slot.name}", **place.annotations}
        return self._write_body(slot, place.annotations)

    def _write_body(self, slot: _Slot, annotations: Json | None = None) -> Json:
        schema = {**slot.stub, **(annotations or {}), **(slot.body or {})}
        exact = not (self._cut or self._loose or self._reply or self._omit)
        if not exact:
            schema.pop("maxContains", None)
        for keyword, key, place in slot.places:
            if keyword in _NEEDS_EXACT and not exact and not (keyword == "not" and _is_whole(place)):
                continue
            inner = self._write(place)
            if key is None:
                schema[keyword] = inner
            elif type(key) is int:
                listed = schema.setdefault("anyOf" if keyword == "oneOf" and not exact else keyword, [])
                # Subtypes that were cut all read alike.
                if not (slot.node.has_subtypes and listed[-1:] == [inner]):
                    listed.append(inner)
            else:
                schema.setdefault(keyword, {})[key] = inner
        return schema


def _is_whole(place: _Place) -> bool:
    """Whether it is written exactly whatever else was cut: it is empty, or a plain list of values."""
    node = place.slot.node
    return place.use.parts == [{}] or (node.is_leaf and not node.loose and "enum" in (place.slot.body or {}))


def _implied_type(node: Node) -> Json:
    """Documents often leave `type: object` out. For an argument without a type, models write a string."""
    if node.is_leaf or not node.properties or node.unions:
        return {}
    return {"type": ["object", "null"] if node.nullable else "object"}


def _has_many_values(node: Node) -> bool:
    return len(node.values) > 4 and (
        len(node.values) > 100 or len(_encode(node.values)) > INLINE_VALUES_BYTES
    )


def _shareable(node: Node) -> bool:
    return not node.is_leaf or _has_many_values(node)


def _title(use: Use, key: str | int | None) -> str:
    """Generators make most titles from the property's name, and those say nothing."""
    title = text(use.first("title")) or (use.name if type(key) is int else "")
    return "" if title.lower().replace(" ", "_") == str(key).lower().replace("-", "_") else title
