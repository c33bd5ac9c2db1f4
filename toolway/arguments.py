"""Turns what a model sent into a tool's canonical arguments: what policies see, and what is sent."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec

from toolway.catalog import Tool
from toolway.errors import Refused
from toolway.plan import BODY, decode_plan
from toolway.shaping import nearest

# What one refusal tells the model. More would crowd its context and help no further.
MAX_FAULTS = 8
MAX_FAULT_CHARACTERS = 300
# Protects the stack of the validator and the serialisers.
MAX_NESTING = 100

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_has_whole_float = re.compile(rb"\.0[,\]}]|e\+?[0-9]{2,3}[,\]}]").search
_LINEAR_TIME = jsonschema_rs.RegexOptions()
_COMPOSITIONS = ("allOf", "anyOf", "oneOf")


class Arguments:
    def __init__(self, tool: Tool) -> None:
        self._aliases, self._hidden = tool.aliases, {_spelling(name) for name in tool.hidden}
        self._fixed: Json = _decode(tool.fixed) if tool.fixed else {}
        self._hidden_in_body: set[str] = set()
        self._fixed_in_body: Json = {}
        self._is_rest = bool(tool.plan)
        self.passes_raw = not (tool.plan or tool.hidden)
        if not tool.plan:
            return
        plan = decode_plan(tool.plan)
        names = {parameter.argument for parameter in plan.parameters} | ({BODY} if plan.body else set())
        self._known = frozenset(names.difference(tool.hidden))
        for name in (name for name in tool.hidden if name not in names):
            field = name.removeprefix(f"{BODY}.")
            self._hidden_in_body.add(_spelling(field))
            if name in self._fixed:
                self._fixed_in_body[field] = self._fixed.pop(name)
        self._schema = schema = _decode(tool.definition)["inputSchema"]
        schema["properties"] = {
            self._aliases.get(key, key): each for key, each in schema["properties"].items()
        }
        schema["required"] = [self._aliases.get(key, key) for key in schema.get("required", ())]
        self._definitions: Json = schema.get("$defs", {})
        self._validator = jsonschema_rs.Draft202012Validator(
            schema, validate_formats=False, pattern_options=_LINEAR_TIME
        )

    def canonical(self, raw: bytes | msgspec.Raw | None) -> Json:
        arguments, text = _read(bytes(raw)) if raw else ({}, b"")
        if self._is_rest:
            if not self._known.issuperset(arguments):
                arguments = self._by_own_names(arguments)
            if b"null" in text:
                # A required body may itself be null.
                stays = BODY if BODY in self._schema["required"] else None
                arguments = {
                    key: value for key, value in arguments.items() if value is not None or key == stays
                }
            if not self._validator.is_valid(arguments):
                arguments = self._mended(arguments)
            elif _has_whole_float(text):
                arguments = _mend(arguments, [self._schema], self._definitions, parse=False)
            if self._hidden_in_body:
                self._shape_body(arguments)
        elif self._hidden:
            _refuse_hidden(arguments, self._hidden, "")
        return arguments | self._fixed if self._fixed else arguments

    def _by_own_names(self, given: Json) -> Json:
        arguments = {}
        for key, value in given.items():
            name = self._aliases.get(key, key)
            if name not in self._known:
                # Hidden arguments answer as those that do not exist.
                listed_as = {own: alias for alias, own in self._aliases.items()}
                listed = sorted(listed_as.get(own, own) for own in self._known)
                advice = nearest(key[:64], listed) or f"; it takes {', '.join(listed[:40]) or 'none'}."
                if BODY in self._known:
                    advice += f" The fields of the request body go inside {BODY!r}."
                raise Refused(f"The tool has no argument {key[:64]!r}{advice}")
            if name in arguments:
                raise Refused(f"The argument {name!r} is given under both of its names; give it once.")
            arguments[name] = value
        return arguments

    def _mended(self, given: Json) -> Json:
        arguments: Json = _mend(given, [self._schema], self._definitions, parse=True)
        if self._validator.is_valid(arguments):
            return arguments
        errors = islice(self._validator.iter_errors(arguments), MAX_FAULTS)
        faults = islice((fault for error in errors for fault in _faults(error)), MAX_FAULTS)
        raise Refused("The call was not made. Change these arguments:\n" + "\n".join(dict.fromkeys(faults)))

    def _shape_body(self, arguments: Json) -> None:
        body = arguments.get(BODY, {})
        if type(body) is not dict:
            raise Refused(f"{BODY!r} must be an object.")
        _refuse_hidden(body, self._hidden_in_body, f"{BODY}.")
        if self._fixed_in_body:
            arguments[BODY] = body | self._fixed_in_body


def _spelling(name: str) -> str:
    """Many backends ignore a name's case, and forms read `name[...]` as part of `name`."""
    return (name.partition("[")[0] or name).casefold()


def _refuse_hidden(given: Json, hidden: set[str], prefix: str) -> None:
    for name in given:
        if _spelling(name) in hidden:
            raise Refused(f"The tool has no argument {prefix + name[:64]!r}; leave it out.")


def _read(raw: bytes) -> tuple[Json, bytes]:
    """The arguments, and their JSON in msgspec's own spelling."""
    try:
        value, text = _parse(raw)
        if type(value) is str:
            value, text = _parse(value.encode() or b"{}")
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refused(f"The arguments are not valid JSON: {error}.") from None
    if type(value) is not dict and value is not None:
        raise Refused("The arguments must be a JSON object.")
    return value or {}, text


def _parse(raw: bytes) -> tuple[Any, bytes]:
    try:
        value = _decode(raw)
        text = _encode(value)
        if len(text) > 2 * MAX_NESTING and text.count(b"[") + text.count(b"{") > MAX_NESTING:
            _check_nesting(value)
    except RecursionError:
        raise Refused(f"The arguments are nested more than {MAX_NESTING} levels deep.") from None
    # A repeated key loses its colon in the decoding, unless an escaped colon makes up for it.
    if text != raw and (text.count(b":") != raw.count(b":") or b"\\u003" in raw):
        json.loads(raw, object_pairs_hook=_refuse_repeats)
    return value, text


def _check_nesting(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [inner for each in members for inner in each if type(inner) is dict or type(inner) is list]
        if not level:
            return
    raise RecursionError


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Refused(f"The key {key[:64]!r} appears twice in the arguments; give it once.")


def _mend(value: Any, schemas: list[Json], definitions: Json, *, parse: bool) -> Any:
    """Parses JSON strings where no string may stand, and writes 12.0 as 12 where only an integer may.

    `schemas` are those that may apply to the value.
    """
    if not schemas or type(value) not in (str, float, list, dict):
        return value
    if type(value) is str:
        if not parse or any(_admits(schema, "string", definitions) for schema in schemas):
            return value
        with suppress(msgspec.DecodeError, UnicodeError):
            parsed = _parse(value.encode())[0]
            value = value if parsed is None or type(parsed) is str else parsed
    if type(value) is float:
        is_whole = value.is_integer() and not any(_admits(each, "number", definitions) for each in schemas)
        return int(value) if is_whole else value
    parts = list(_parts(schemas, definitions))
    if type(value) is list:
        items = [part["items"] for part in parts if part.get("items") and "prefixItems" not in part]
        return [_mend(item, items, definitions, parse=parse) for item in value]
    if type(value) is dict:
        return {
            key: _mend(inner, _of_property(parts, key), definitions, parse=parse)
            for key, inner in value.items()
        }
    return value


def _parts(schemas: list[Json], definitions: Json) -> Iterator[Json]:
    waiting, seen = list(schemas), set()
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen.add(id(part))
            yield part
            waiting += [branch for keyword in _COMPOSITIONS for branch in part.get(keyword, ())]
            waiting += [definitions[part["$ref"].rpartition("/")[2]]] if "$ref" in part else []


def _of_property(parts: list[Json], key: str) -> list[Json]:
    found = (part.get("properties", {}).get(key, part.get("additionalProperties")) for part in parts)
    return [schema for schema in found if type(schema) is dict]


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


def _faults(error: jsonschema_rs.ValidationError) -> Iterator[str]:
    """Of alternatives that all fail, the one that the value comes closest to says the most."""
    kind: Any = error.kind
    place = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in error.instance_path)[1:]
    message = error.message
    if kind.name == "anyOf" or (kind.name == "oneOf" and all(kind.context)):
        depth = len(error.instance_path)
        of_its_type = [
            errors
            for errors in kind.context
            if not any(each.kind.name == "type" and len(each.instance_path) == depth for each in errors)
        ]
        for inner in min(of_its_type or kind.context, key=_distance):
            yield from _faults(inner)
        return
    if kind.name == "enum":
        message = "must be one of " + ", ".join(_encode(value).decode() for value in kind.options[:40])
    if len(message) > MAX_FAULT_CHARACTERS:
        message = f"{message[: MAX_FAULT_CHARACTERS // 2]} … {message[-MAX_FAULT_CHARACTERS // 2 :]}"
    yield f"- {place[:MAX_FAULT_CHARACTERS]}: {message}" if place else f"- {message}"


def _distance(errors: list[jsonschema_rs.ValidationError]) -> tuple[bool, int]:
    """A wrong constant usually means that another alternative was meant."""
    return any(error.kind.name == "enum" for error in errors), len(errors)
