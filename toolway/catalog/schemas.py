"""Repairs an MCP server's JSON Schemas, so that clients can compile them and model APIs take them.

Both refuse a whole list of tools for one bad schema. A keyword with a wrong value is respelled where its
meaning is plain, and is otherwise dropped, which only lets more through: the server still checks its calls.
A schema that has no fault comes out as it went in.

References are checked last, when the rest has its final shape. Each `$id` is dropped, and references to it
become pointers, because the TypeScript SDK takes two tools' schemas with the same `$id` for one.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from toolway.catalog.patterns import for_javascript

Json = dict[str, Any]

# The names that hand-written schemas give to JSON's types.
TYPE_NAMES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    **dict.fromkeys(("int", "int32", "int64", "long"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("str", "file", "text", "date", "datetime", "date-time", "uuid"), "string"),
    "bool": "boolean",
    "list": "array",
    "dict": "object",
    "none": "null",
}
# Bounds the time that one pattern takes to compile.
MAX_PATTERN_CHARACTERS = 2_000
# Bounds the work on a chain of references to references. A longer one is taken for a circle.
MAX_REFERENCE_HOPS = 32

COMBINATORS = ("allOf", "anyOf", "oneOf")
_SUBSCHEMA = {
    *("additionalItems", "additionalProperties", "contains", "contentSchema", "else", "if", "items", "not"),
    *("propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
}
_SUBSCHEMA_LISTS = {*COMBINATORS, "prefixItems"}
_SUBSCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# Ajv throws on these: the first is draft 4's `$id`, and the others are its own.
_REFUSED = {
    "id",
    "$async",
    *(f"format{kind}{end}" for kind in ("", "Exclusive") for end in ("Minimum", "Maximum")),
}
_KNOWN_DIALECT = re.compile(r"https?://json-schema\.org/(draft-0[67]|draft/20(19-09|20-12))/schema#?")
_ANCHOR = re.compile(r"[A-Za-z_][-\w.]*", re.ASCII)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value) and len({*value}) == len(value)


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        ("title", "description", "format", "$comment", "$ref", "contentEncoding", "contentMediaType"),
        lambda value: type(value) is str,
    ),
    **dict.fromkeys(
        ("uniqueItems", "deprecated", "readOnly", "writeOnly", "nullable"), lambda value: type(value) is bool
    ),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(
        (end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")),
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    **dict.fromkeys(_REFUSED, lambda value: False),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "examples": lambda value: type(value) is list,
    "dependentRequired": lambda value: type(value) is dict and all(map(_is_names, value.values())),
    "$schema": lambda value: type(value) is str and bool(_KNOWN_DIALECT.fullmatch(value)),
}
_DROP: Any = object()


def repaired_schema(schema: Json) -> Json:
    return _Repair().of(schema)


class _Repair:
    def __init__(self) -> None:
        # Where each `$id` and `$anchor` is: as a pointer from the root.
        self._places = {"": "#"}
        # Each schema that has a `$ref`, with the `$id` that it lies under.
        self._references: list[tuple[Json, str]] = []
        self._repaired: set[int] = set()

    def of(self, schema: Json) -> Json:
        root: Any = self._schema(schema, "#", "")
        # The list grows as targets in unusual places, such as `#/components`, are repaired.
        for holder, base in self._references:
            self._resolve(holder, base, root)
        for holder, _ in self._references:
            if _is_circular(holder, root):
                del holder["$ref"]
        return dict(root)

    def _schema(self, given: Any, at: str, base: str) -> Json | bool:
        if type(given) is bool:
            return given
        if type(given) is not dict:
            # The shorthand {"name": "string"}.
            given = {"type": given} if type(given) is str else {}
        if type(given.get("$id")) is str:
            base = given["$id"].removesuffix("#")
            self._places[base] = at
        given = _in_current_draft(given)
        schema = {}
        for keyword, value in given.items():
            if (value := self._value(keyword, value, at, base)) is not _DROP:
                schema[keyword] = value
        types = schema.get("type", ())
        if "nullable" in schema and (not types or "null" in types):
            del schema["nullable"]
        if "array" in types:
            # OpenAI and Gemini refuse an array that does not say what it holds.
            schema.setdefault("items", {})
        if len(schema.get("patternProperties", ())) < len(_object(given.get("patternProperties"))):
            schema.pop("additionalProperties", None)
        if "$ref" in schema:
            self._references.append((schema, base))
        self._repaired.add(id(schema))
        return schema

    def _value(self, keyword: str, value: Any, at: str, base: str) -> Any:
        if is_valid := _IS_VALID.get(keyword):
            return value if is_valid(value) else _DROP
        if respelled := _RESPELLED.get(keyword):
            return respelled(value)
        if keyword in _SUBSCHEMA:
            return _DROP if value is None else self._schema(value, f"{at}/{keyword}", base)
        if keyword in _SUBSCHEMA_LISTS:
            members = enumerate(value if type(value) is list else ())
            return [self._schema(each, f"{at}/{keyword}/{place}", base) for place, each in members] or _DROP
        if keyword in _SUBSCHEMA_MAPS or keyword == "dependencies":
            return self._by_name(keyword, _object(value), f"{at}/{keyword}", base)
        if keyword == "$anchor":
            if type(value) is not str or not _ANCHOR.fullmatch(value) or f"#{value}" in self._places:
                return _DROP
            self._places[f"#{value}"] = at
        return _DROP if keyword == "$id" else value

    def _by_name(self, keyword: str, members: Json, at: str, base: str) -> Json:
        schemas: Json = {}
        for name, each in members.items():
            if keyword == "patternProperties" and (name := _pattern(name)) is _DROP:
                continue
            is_names = keyword == "dependencies" and _is_names(each)
            step = name.replace("~", "~0").replace("/", "~1")
            schemas[name] = each if is_names else self._schema(each, f"{at}/{step}", base)
        return schemas

    def _resolve(self, holder: Json, base: str, root: Json) -> None:
        reference = holder["$ref"]
        name, _, fragment = reference.partition("#")
        if fragment[:1] not in ("", "/"):
            pointers = [self._places.get(f"#{fragment}")]
        else:
            # A schema that was pasted into another often keeps pointers that are meant from the root.
            starts = [self._places.get(name)] if name else [self._places[base], "#"]
            pointers = [start and start + unquote(fragment) for start in starts]
        for pointer in pointers:
            if pointer and (target := target_of(pointer, root)) is not None:
                if unquote(reference) != pointer:
                    holder["$ref"] = quote(pointer, safe="#/$")
                if type(target) is dict and id(target) not in self._repaired:
                    self._repair_in_place(target, pointer, base)
                return
        del holder["$ref"]

    def _repair_in_place(self, target: Json, at: str, base: str) -> None:
        schema: Any = self._schema(target, at, base)
        target.clear()
        target.update(schema)
        self._repaired.add(id(target))
        if "$ref" in target:
            self._references[-1] = target, self._references[-1][1]


def target_of(pointer: str, root: Json) -> Json | bool | None:
    """The schema at a pointer such as `#/$defs/Pet`, if there is one."""
    found: Any = root
    for step in pointer.split("/")[1:]:
        if type(found) is list and step.isdecimal() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = _object(found).get(step.replace("~1", "/").replace("~0", "~"))
    return found if type(found) in (dict, bool) else None


def _is_circular(holder: Json, root: Json) -> bool:
    for _ in range(MAX_REFERENCE_HOPS):
        if "$ref" not in holder:
            return False
        holder = _object(target_of(unquote(holder["$ref"]), root))
    return True


def _in_current_draft(given: Json) -> Json:
    """With the forms of drafts 3 to 7 that 2020-12 refuses spelled anew."""
    schema = dict(given)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if schema.get(exclusive) is True:
            schema[exclusive] = schema.pop(bound, None)
    if type(schema.get("items")) is list:
        schema["prefixItems"], schema["items"] = schema["items"], {}
        schema.pop("additionalItems", None)
    properties = _object(schema.get("properties")).items()
    if marked := [name for name, each in properties if _object(each).get("required") is True]:
        schema["required"] = [*(schema["required"] if type(schema.get("required")) is list else ()), *marked]
    return schema


def _type(value: Any) -> Any:
    names = [TYPE_NAMES.get(str(name).lower()) for name in (value if type(value) is list else [value])]
    if value is None or not names or None in names:
        return _DROP
    return list(dict.fromkeys(names)) if type(value) is list else names[0]


def _required(value: Any) -> Any:
    names = [value] if type(value) is str else value
    return list(dict.fromkeys(name for name in names if type(name) is str)) if type(names) is list else _DROP


def _enum(value: Any) -> Any:
    values = {msgspec.json.encode(each): each for each in (value if type(value) is list else ())}
    return list(values.values()) or _DROP


def _pattern(value: Any) -> Any:
    fits = type(value) is str and len(value) <= MAX_PATTERN_CHARACTERS
    return pattern if fits and (pattern := _for_javascript(value)) is not None else _DROP


_for_javascript = lru_cache(maxsize=1024)(for_javascript)
_RESPELLED = {"type": _type, "required": _required, "enum": _enum, "pattern": _pattern}


def _object(value: Any) -> Json:
    return value if type(value) is dict else {}
