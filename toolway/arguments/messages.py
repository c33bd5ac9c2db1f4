"""Tells a model which of its arguments to change.

The validator can list faults, but it builds all of them first, and their number doubles with each level of
alternatives. So this module walks down to the faults itself, and stops at the first few. It asks the
validator only whether a part is valid, and for the faults of a value itself, without those of its members.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import jsonschema_rs

from toolway.arguments.coercion import LINEAR_TIME, matches
from toolway.arguments.reading import Json
from toolway.numbers import encode

# What one refusal tells the model. More would crowd its context and help no further.
MAX_FAULTS = 8
MAX_FAULT_CHARACTERS = 300
# Bound the walk where many alternatives meet many values. Past them a fault is placed less exactly.
BASE_STEPS, STEPS_PER_VALUE = 10_000, 2

# The keywords that the walk follows by itself.
_FOLLOWED = frozenset(
    ("$ref", "$defs", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas"),
)
# These depend on what the other keywords have matched, so only the whole schema can judge them.
_UNEVALUATED = frozenset(("unevaluatedProperties", "unevaluatedItems"))


class _Fault(NamedTuple):
    place: tuple[str | int, ...]
    keyword: str
    message: str
    # It is a fault only of the closest among some alternatives.
    is_guess: bool = False

    def within(self, step: str | int) -> "_Fault":
        """Which alternative was meant for a member says nothing of which was meant for its owner."""
        return _Fault((step, *self.place), "anyOf" if self.is_guess else self.keyword, self.message)


class _Known(dict[tuple[int, int], list[_Fault]]):
    """The faults of each value under each schema, by their ids."""

    # How many more members the walk may look at.
    steps_left = 0


class Explainer:
    """Keeps a validator for each part of one schema that a refusal has needed."""

    def __init__(self, schema: Json) -> None:
        self._schema, self._definitions = schema, schema.get("$defs", {})
        self._validators: dict[tuple[int, bool], jsonschema_rs.Draft202012Validator] = {}

    def explain(self, arguments: Json) -> str:
        known = _Known()
        known.steps_left = BASE_STEPS + STEPS_PER_VALUE * encode(arguments).count(b",")
        lines = dict.fromkeys(map(_line, self._faults(arguments, self._schema, known)))
        return "The call was not made, because some arguments are wrong.\n" + "\n".join(lines)

    def _validator(self, schema: Any, *, shallow: bool = False) -> jsonschema_rs.Draft202012Validator:
        key = id(schema), shallow
        if key not in self._validators:
            own = _shallow(schema) if shallow else schema
            if type(own) is dict and b'"$ref"' in encode(own):
                own = own | {"$defs": self._definitions}
            self._validators[key] = jsonschema_rs.Draft202012Validator(
                own, validate_formats=False, pattern_options=LINEAR_TIME
            )
        return self._validators[key]

    def _faults(self, value: Any, schema: Any, known: _Known) -> list[_Fault]:
        key = id(value), id(schema)
        if key not in known:
            if self._validator(schema).is_valid(value):
                return []
            # A schema may lead back to itself without a step into the value.
            known[key] = []
            faults = list(islice(self._find(value, schema, known), MAX_FAULTS))
            if not faults and not _UNEVALUATED.isdisjoint(schema):
                faults = list(islice(_reported(self._validator(schema), value), MAX_FAULTS))
            known[key] = faults or [_Fault((), "", "does not fit its schema")]
        return known[key]

    def _find(self, value: Any, schema: Any, known: _Known) -> Iterator[_Fault]:
        yield from _reported(self._validator(schema, shallow=True), value)
        if type(schema) is not dict:
            return
        for step, member, part in _members(value, schema):
            known.steps_left -= 1
            if known.steps_left < 0:
                break
            for fault in self._faults(member, part, known):
                yield fault.within(step)
        for part in self._applying(value, schema):
            yield from self._faults(value, part, known)
        for keyword in ("anyOf", "oneOf"):
            branches = [self._faults(value, branch, known) for branch in schema.get(keyword, ())]
            if branches and all(branches):
                yield from _closest(branches)
            elif keyword == "oneOf" and branches.count([]) > 1:
                yield _Fault((), keyword, "fits more than one of the alternatives in 'oneOf'")

    def _applying(self, value: Any, schema: Json) -> Iterator[Any]:
        """The further schemas that the value itself must fit."""
        if "$ref" in schema:
            yield self._definitions[schema["$ref"].rpartition("/")[2]]
        yield from schema.get("allOf", ())
        if "if" in schema:
            yield schema.get("then" if self._validator(schema["if"]).is_valid(value) else "else", True)
        if type(value) is dict:
            yield from (part for name, part in schema.get("dependentSchemas", {}).items() if name in value)


def _shallow(schema: Any) -> Any:
    """The schema with nothing to say of a value's members, except which of them may be there."""
    if type(schema) is not dict:
        return schema
    own = {key: each for key, each in schema.items() if key not in _FOLLOWED and key not in _UNEVALUATED}
    for keyword in ("properties", "patternProperties"):
        if keyword in own:
            own[keyword] = dict.fromkeys(own[keyword], True)
    own.pop("items", None)
    own.pop("prefixItems", None)
    if own.get("additionalProperties") is not False:
        own.pop("additionalProperties", None)
    return own


def _members(value: Any, schema: Json) -> Iterator[tuple[str | int, Any, Any]]:
    """Each member of a value, with its name or index and a schema that it must fit."""
    if type(value) is list:
        first, rest = schema.get("prefixItems", ()), schema.get("items", True)
        for at, item in enumerate(value if rest is not True else value[: len(first)]):
            yield at, item, first[at] if at < len(first) else rest
    elif type(value) is dict:
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        others = schema.get("additionalProperties")
        for name, member in value.items():
            parts = [part for pattern, part in patterns.items() if matches(pattern, name)]
            parts += [named[name]] if name in named else []
            for part in parts or ([others] if others else ()):
                yield name, member, part


def _reported(validator: jsonschema_rs.Draft202012Validator, value: Any) -> Iterator[_Fault]:
    for error in validator.iter_errors(value):
        kind: Any = error.kind
        message = error.message
        if kind.name == "enum":
            message = "must be one of " + ", ".join(encode(option).decode() for option in kind.options[:40])
        if len(message) > MAX_FAULT_CHARACTERS:
            message = f"{message[: MAX_FAULT_CHARACTERS // 2]} … {message[-MAX_FAULT_CHARACTERS // 2 :]}"
        yield _Fault(tuple(error.instance_path), kind.name, message)


def _closest(branches: list[list[_Fault]]) -> Iterator[_Fault]:
    """Of alternatives that all fail, the one that the value comes closest to says the most."""
    of_its_type = [
        faults for faults in branches if not any(each.keyword == "type" and not each.place for each in faults)
    ]
    return (fault._replace(is_guess=True) for fault in min(of_its_type or branches, key=_distance))


def _distance(faults: list[_Fault]) -> tuple[bool, int]:
    """A wrong constant usually means that another alternative was meant."""
    own = [fault for fault in faults if fault.keyword != "anyOf"]
    return any(fault.keyword in ("enum", "not") for fault in own), len(own) + (len(own) < len(faults))


def _line(fault: _Fault) -> str:
    place = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in fault.place)[1:]
    return f"- {place[:MAX_FAULT_CHARACTERS]}: {fault.message}" if place else f"- {fault.message}"
