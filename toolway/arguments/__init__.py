"""Turns what a model sent into a tool's canonical arguments: what policies see, and what is sent."""

import re

import jsonschema_rs
import msgspec

from toolway import numbers
from toolway.arguments.coercion import LINEAR_TIME, Mender
from toolway.arguments.fields import Fields
from toolway.arguments.messages import Explainer
from toolway.arguments.reading import Json, read
from toolway.catalog import Tool
from toolway.catalog.plan import BODY, decode_plan
from toolway.errors import Refused, nearest

_decode = msgspec.json.Decoder().decode
_has_whole_float = re.compile(rb"\.0+[,\]}]|[eE]\+?[0-9]{1,4}[,\]}]").search


class Arguments:
    def __init__(self, tool: Tool) -> None:
        self._aliases, self._hidden = tool.aliases, {_spelling(name) for name in tool.hidden}
        self._fixed: Json = numbers.decode(tool.fixed) if tool.fixed else {}
        self._hidden_in_body: set[str] = set()
        self._fixed_in_body: Json = {}
        # Set for a tool whose body is checked.
        self.fields: Fields | None = None
        self._is_rest = bool(tool.plan)
        self.passes_raw = not (tool.plan or tool.hidden or tool.aliases)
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
        if tool.unchecked:
            # No request can be built without its path. The backend judges all the rest.
            in_path = {parameter.argument for parameter in plan.parameters if parameter.place == "path"}
            self._schema = schema = {"required": sorted(in_path & self._known)}
        self._definitions: Json = schema.get("$defs", {})
        if body := schema.get("properties", {}).get(BODY):
            self.fields = Fields(body, self._definitions, self._fixed_in_body)
        self._explainer, self._mender = Explainer(schema), Mender(schema, self._definitions)
        self._validator = jsonschema_rs.Draft202012Validator(
            schema, validate_formats=False, pattern_options=LINEAR_TIME
        )

    def canonical(self, raw: bytes | msgspec.Raw | None) -> Json:
        arguments, text = read(bytes(raw)) if raw else ({}, b"")
        if self._is_rest:
            if not self._known.issuperset(arguments):
                arguments = self._by_own_names(arguments)
            if b"null" in text:
                # Whether a required one may be null is for its schema to say.
                required = self._schema["required"]
                arguments = {
                    key: value for key, value in arguments.items() if value is not None or key in required
                }
            if not self._validator.is_valid(arguments):
                arguments = self._mended(arguments)
            elif _has_whole_float(text):
                arguments = self._mender.mend(arguments, parse=False)
            if self._hidden_in_body:
                self._shape_body(arguments)
        else:
            if self._aliases:
                arguments = self._by_own_names(arguments)
            if self._hidden:
                _refuse_hidden(arguments, self._hidden, "")
        return arguments | self._fixed if self._fixed else arguments

    def _by_own_names(self, given: Json) -> Json:
        arguments = {}
        for key, value in given.items():
            name = self._aliases.get(key, key)
            if self._is_rest and name not in self._known:
                # Hidden arguments answer as those that do not exist.
                listed_as = {own: alias for alias, own in self._aliases.items()}
                listed = sorted(listed_as.get(own, own) for own in self._known)
                advice = nearest(key[:64], listed) or f" It takes {', '.join(listed[:40]) or 'none'}."
                if BODY in self._known:
                    advice += f" The fields of the request body go inside {BODY!r}."
                raise Refused(f"The tool has no argument {key[:64]!r}.{advice}")
            if name in arguments:
                raise Refused(f"The argument {name!r} is given under both of its names; give it once.")
            arguments[name] = value
        return arguments

    def _mended(self, given: Json) -> Json:
        arguments: Json = self._mender.mend(given, parse=True)
        if self._validator.is_valid(arguments):
            return arguments
        raise Refused(self._explainer.explain(arguments))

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
