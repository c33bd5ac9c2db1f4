"""A tool's arguments, as typed on a command line."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from toolway.errors import UserError
from toolway.numbers import read_number


def parse(words: Sequence[str], input_schema: Callable[[], Any]) -> dict[str, Any]:
    """One JSON object, `-` for one on standard input, or pairs.

    `NAME=TEXT` takes the type that the schema gives it, `NAME:=JSON` the type that is written, and
    `NAME.INNER=` fills an object.
    """
    if len(words) == 1 and (words[0] == "-" or words[0].lstrip().startswith("{")):
        value = _json(sys.stdin.buffer.read() if words[0] == "-" else words[0], "The arguments")
        if not isinstance(value, dict):
            raise UserError("The arguments must be a JSON object.")
        return value
    arguments: dict[str, Any] = {}
    schema = input_schema() if words else {}
    for word in words:
        name, equals, text = word.partition("=")
        if not name or not equals:
            raise UserError(f"{word!r} is not an argument. Write NAME=VALUE, NAME:=JSON, or one JSON object.")
        holder, key, inner = _slot(arguments, name.removesuffix(":"), schema)
        types = _types(inner)
        if name.endswith(":"):
            holder[key] = _json(text, name[:-1])
        elif "array" in types and "string" not in types and not text.lstrip().startswith("["):
            holder.setdefault(key, []).append(_typed(text, _types(inner.get("items"))))
        elif key in holder:
            raise UserError(f"{name} is given twice.")
        else:
            holder[key] = _typed(text, types)
    return arguments


def _slot(holder: dict[str, Any], name: str, schema: Any) -> tuple[dict[str, Any], str, Any]:
    """The object that `name` belongs in, its key there, and its schema."""
    properties = schema.get("properties", {}) if isinstance(schema, dict) else {}
    outer, dot, rest = name.partition(".")
    if name in properties or not dot:
        return holder, name, properties.get(name)
    if not isinstance(holder.setdefault(outer, {}), dict):
        raise UserError(f"{outer} is given twice.")
    return _slot(holder[outer], rest, properties.get(outer))


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    found = {named} if isinstance(named, str) else set(named)
    return found.union(*(_types(part) for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, [])))


def _typed(text: str, types: set[str]) -> Any:
    """What does not parse goes as text, and the gateway says what is wrong with it."""
    try:
        return text if "string" in types else _json(text, "")
    except UserError:
        return text


def _json(text: str | bytes, what: str) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse, parse_float=read_number)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what}: not valid JSON: {error}") from None
