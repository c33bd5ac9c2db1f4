"""Brings what an MCP server lists into the form that clients and model APIs accept.

The TypeScript SDK refuses a whole list for one field of the wrong type, and model APIs refuse a whole request
for one tool's schema. On a merged list that would take every other backend's tools too. So a known field of
the wrong type is left out, and an unknown field stays as it is.
"""

import contextlib
import re
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from toolway.catalog.schemas import COMBINATORS, Json, repaired_schema, target_of
from toolway.errors import UserError

# Pydantic's JSON parser, which the Python SDK uses, refuses a message that is nested 200 levels deep.
MAX_DEPTH = 100
# Bounds the work of merging the alternatives at the root of an `inputSchema`.
MAX_MERGED_SCHEMAS = 1_000

# Each of these gives the types of an object's known fields. A list stands for a list of such objects.
# An object in a list must have the first field that its shape names.
_Shape = dict[str, Any]
_ICON: _Shape = {"src": str, "mimeType": str, "sizes": list[str], "theme": Literal["light", "dark"]}
_LISTED: _Shape = {"name": str, "title": str, "description": str, "icons": [_ICON], "_meta": dict}
_HINTS = dict.fromkeys(("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"), bool)
_TOOL = _LISTED | {
    "inputSchema": dict,
    "outputSchema": dict,
    "annotations": {"title": str, **_HINTS},
    "execution": {"taskSupport": Literal["required", "optional", "forbidden"]},
}
_PROMPT = _LISTED | {"arguments": [{"name": str, "title": str, "description": str, "required": bool}]}
_RESOURCE = _LISTED | {
    "mimeType": str,
    "size": int,
    "annotations": {"audience": list[Literal["user", "assistant"]], "priority": float, "lastModified": str},
}
# Under these keywords, a subschema that lets more through can make the whole let less through.
_INVERTING = re.compile(rb'"(oneOf|not|if)":')
# Ajv looks for these even under unknown keywords, and throws on one that is malformed or used twice.
_NAMED_PLACE = re.compile(rb'"\$(id|anchor|dynamicAnchor)":"')


def repaired_tool(entry: Json) -> Json:
    """Raises `UserError` for a tool that cannot be offered."""
    _check_depth(entry)
    tool = _fitted(entry, _TOOL)
    if "inputSchema" not in tool and isinstance(text := entry.get("inputSchema"), str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return repaired_tool(entry | {"inputSchema": msgspec.json.decode(text, type=dict)})
    tool["inputSchema"] = _input_schema(tool.get("inputSchema", {}))
    if "outputSchema" in tool:
        given, schema = tool["outputSchema"], repaired_schema(tool["outputSchema"])
        tool["outputSchema"] = _with_object_properties(schema)
        may_be_stricter = schema != given and _INVERTING.search(msgspec.json.encode(given))
        if may_be_stricter or _NAMED_PLACE.search(msgspec.json.encode(schema)):
            # Clients discard a result that breaks the schema, and take any result without one.
            del tool["outputSchema"]
    return tool


def with_aliases(schema: Json, aliases: dict[str, str]) -> Json:
    """An `inputSchema` whose arguments go by these aliases, and that refers to no argument which it lacks."""
    listed_as = {own: alias for alias, own in aliases.items()}
    properties = {}
    for name, each in schema["properties"].items():
        if name in listed_as:
            each = each | {"description": f"{name}: {each.get('description', '')}".removesuffix(": ")}
        properties[listed_as.get(name, name)] = each
    required = [listed_as.get(name, name) for name in schema.get("required", ())]
    return repaired_schema(schema | {"properties": properties, "required": required})


def repaired_prompt(entry: Json) -> Json:
    """Raises `UserError` for a prompt that cannot be offered."""
    _check_depth(entry)
    return _fitted(entry, _PROMPT)


def repaired_resource(entry: Json, uri: str) -> Json:
    """A resource or a template. Clients insist on its name."""
    resource = _fitted(entry, _RESOURCE)
    resource.setdefault("name", uri)
    return resource


def _fitted(given: Json, shape: _Shape) -> Json:
    fitted = {}
    for key, value in given.items():
        kind = shape.get(key)
        if kind is None or type(value) is kind:
            fitted[key] = value
        elif type(kind) is dict:
            if type(value) is dict:
                fitted[key] = _fitted(value, kind)
        elif type(kind) is list:
            if type(value) is list:
                members = (_fitted(each, kind[0]) for each in value if type(each) is dict)
                fitted[key] = [each for each in members if next(iter(kind[0])) in each]
        else:
            with contextlib.suppress(msgspec.ValidationError):
                fitted[key] = msgspec.convert(value, kind)
    return fitted


def _check_depth(entry: Json) -> None:
    level: list[Any] = [entry]
    for _ in range(MAX_DEPTH):
        members = (each.values() if type(each) is dict else each for each in level)
        if not (level := [inner for each in members for inner in each if type(inner) in (dict, list)]):
            return
    raise UserError(f"its definition is nested more than {MAX_DEPTH} levels deep")


def _input_schema(given: Json) -> Json:
    schema = repaired_schema(given)
    if "object" not in schema.get("type", "object"):
        raise UserError("its inputSchema does not describe an object")
    if not schema.keys().isdisjoint(("$ref", *COMBINATORS)):
        # References into the parts that were merged now lead nowhere.
        schema = repaired_schema(_Merger(schema).flattened())
    # OpenAI refuses these at the root, where they can only narrow what the server takes.
    for keyword in ("not", "enum", "const"):
        schema.pop(keyword, None)
    schema["type"] = "object"
    return _with_object_properties(schema)


def _with_object_properties(schema: Json) -> Json:
    """The TypeScript SDK refuses `true` and `false` as the schema of a top-level property."""
    for name, each in schema.get("properties", {}).items():
        if type(each) is bool:
            schema["properties"][name] = {} if each else {"not": {}}
    return schema


class _Merger:
    """Anthropic and OpenAI refuse alternatives at the root, so one object gets all their properties."""

    def __init__(self, root: Json) -> None:
        self._root, self._left = root, MAX_MERGED_SCHEMAS
        # Each property's distinct schemas, by their encoding.
        self._properties: dict[str, dict[bytes, Any]] = {}
        self._choices: list[str] = []

    def flattened(self) -> Json:
        required = self._merge(self._root, ())
        schema = {key: value for key, value in self._root.items() if key not in ("$ref", *COMBINATORS)}
        own, merged = schema.get("properties", {}), {}
        for name, found in self._properties.items():
            first, *others = found.values()
            merged[name] = own.get(name) or ({"anyOf": [first, *others]} if others else first)
        schema["properties"] = merged
        if required:
            schema["required"] = required
        if self._choices:
            schema["description"] = " ".join([schema.get("description", ""), *self._choices]).strip()
        return schema

    def _merge(self, part: Any, within: tuple[int, ...]) -> list[str]:
        """Collects the properties of a schema and of its parts, and gives those that it always requires."""
        if type(part) is not dict or id(part) in within:
            return []
        self._left -= 1
        if self._left < 0 or len(within) > MAX_DEPTH:
            raise UserError("its inputSchema has too many alternatives at its root")
        within += (id(part),)
        for name, each in part.get("properties", {}).items():
            # An alternative writes `false` for the properties of the others.
            if each is not False:
                self._properties.setdefault(name, {})[msgspec.json.encode(each)] = each
        required = list(part.get("required", ()))
        referred = [target_of(unquote(part["$ref"]), self._root)] if "$ref" in part else []
        for each in (*referred, *part.get("allOf", ())):
            required += self._merge(each, within)
        for keyword in ("anyOf", "oneOf"):
            needs = [self._merge(each, within) for each in part.get(keyword, ())]
            common = [name for name in needs[0] if all(name in each for each in needs)] if needs else []
            choices = dict.fromkeys(
                " and ".join(name for name in each if name not in common) for each in needs
            )
            if len(choices) > 1 and all(choices):
                self._choices.append(f"Give {', or '.join(choices)}.")
            required += common
        return list(dict.fromkeys(required))
