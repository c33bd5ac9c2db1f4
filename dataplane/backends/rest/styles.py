"""Writes one value in an OpenAPI style. A value that would be read back as another is refused."""

import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from dataplane.errors import Refused
from toolway.catalog.plan import Field, Parameter, Style
from toolway.numbers import as_integer, encode

Escape = Callable[[str], str]

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
_is_unreserved = re.compile(r"[A-Za-z0-9._~-]*").fullmatch
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_NOT_IN_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]|^[ \t]|[ \t]$")
_NOT_IN_COOKIE = re.compile(r"[^\x20-\x7e]|;")
_NOT_ASCII = re.compile(r"[^\x00-\x7e]+")
DEFAULT_FIELD = Field()


def escape(text: str) -> str:
    return text if _is_unreserved(text) else quote(text, "")


def escape_in_query(text: str) -> str:
    """For `allowReserved`. What would end the value or the query, or mean a space, is still escaped."""
    return quote(_LONE_PERCENT.sub("%25", text), "%:/?@!$'()*,=")


def escape_in_segment(text: str) -> str:
    """For `allowReserved` in a path. An escaped dot is written plainly, so that a dot segment shows."""
    return quote(_LONE_PERCENT.sub("%25", re.sub("%2[eE]", ".", text)), "%:@!$&'()*+,=")


def escape_in_path(text: str) -> str:
    """For a value that spans segments. Its % is escaped too, or it could spell a dot segment."""
    return quote(text, "/:@!$&'()*+,=")


def scalar(value: Any) -> str:
    """An array or object in a place for which its style has no rule is written as JSON."""
    kind = type(value)
    if kind is str:
        return value  # type: ignore[no-any-return]
    if kind is int:
        return str(value)
    if kind is float:
        return str(as_integer(value)) if value.is_integer() else f"{Decimal(repr(value)):f}"
    if kind is Decimal:
        return f"{value:f}"
    return "" if value is None else as_json(value)


def as_json(value: Any) -> str:
    return encode(value).decode()


def _members(value: list[Any] | dict[str, Any], explode: bool, escaped: Escape) -> list[str]:
    if isinstance(value, list):
        return [escaped(scalar(item)) for item in value if item is not None]
    entries = [(escaped(key), escaped(scalar(item))) for key, item in value.items() if item is not None]
    return (
        [f"{key}={item}" for key, item in entries]
        if explode
        else [text for entry in entries for text in entry]
    )


def _joined(name: str, members: list[str], style: Style, escaped: Escape) -> str:
    delimiter = escaped(_DELIMITERS[style]) if style in _DELIMITERS else ","
    if any(delimiter in member for member in members):
        raise Refused(
            f"No item of {name!r} may contain {_DELIMITERS.get(style, ',')!r}, which separates them."
        )
    return delimiter.join(members)


def flattened(name: str, value: Any, inner_styles: list[Style]) -> Any:
    """An array whose inner arrays are joined into strings."""
    if not inner_styles or type(value) is not list:
        return value
    style, *deeper = inner_styles
    items = (flattened(name, item, deeper) for item in value)
    return [
        _joined(name, _members(item, False, str), style, str) if type(item) is list else item
        for item in items
    ]


def in_path(parameter: Parameter, value: Any) -> str:
    style, explode = parameter.style, parameter.explode
    escaped: Escape = escape
    if parameter.allow_reserved:
        escaped = escape_in_path if parameter.spans_segments else escape_in_segment
    if style == "json":
        return escape(as_json(value))
    is_scalar = type(value) is not list and type(value) is not dict
    members = [escaped(scalar(value))] if is_scalar else _members(value, explode, escaped)
    if style == "matrix":
        name = escape(parameter.name)
        if explode and type(value) is dict:
            return "".join(f";{member}" for member in members)
        values = members if explode else [",".join(members)]
        return "".join(f";{name}={each}" if each else f";{name}" for each in values)
    if style == "label":
        return "." + ("." if explode else ",").join(members)
    return members[0] if is_scalar else _joined(parameter.argument, members, style, escaped)


def in_header(parameter: Parameter, value: Any) -> str:
    if parameter.style == "json":
        return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], as_json(value))
    if type(value) is list or type(value) is dict:
        text = _joined(parameter.argument, _members(value, parameter.explode, str), parameter.style, str)
    else:
        text = scalar(value)
    if _NOT_IN_HEADER.search(text):
        raise Refused(
            f"{parameter.argument!r} is sent as a header, so it cannot hold a line break or another "
            "control character, nor start or end with a space."
        )
    return text


def in_cookie(text: str) -> str:
    """For the `cookie` style, which escapes nothing."""
    if _NOT_IN_COOKIE.search(text):
        raise Refused("A cookie can hold only printable ASCII without a semicolon; percent-encode the rest.")
    return text


def pairs(name: str, value: Any, style: Style, explode: bool, escaped: Escape) -> Iterator[tuple[str, str]]:
    """Plain names and escaped values, for a query, a cookie or a form."""
    if style == "json":
        yield name, escaped(as_json(value))
    elif type(value) is not list and type(value) is not dict:
        yield name, escaped(scalar(value))
    elif style == "deepObject":
        yield from _bracketed(name, value, escaped)
    elif not explode:
        if members := _members(value, False, escaped):
            yield name, _joined(name, members, style, escaped)
    elif isinstance(value, list):
        yield from ((name, member) for member in _members(value, True, escaped))
    else:
        for key, inner in value.items():
            items = inner if type(inner) is list else [inner]
            yield from ((key, member) for member in _members(items, True, escaped))


def _bracketed(name: str, value: Any, escaped: Escape) -> Iterator[tuple[str, str]]:
    """OpenAPI defines one level. Deeper ones are written as Stripe, Rails, PHP and qs read them."""
    if type(value) is dict:
        for key, inner in value.items():
            if "]" in key or "[" in key:
                raise Refused(f"The key {key[:64]!r} in {name[:64]!r} cannot hold brackets; nest it instead.")
            yield from _bracketed(f"{name}[{key}]", inner, escaped)
    elif type(value) is list:
        indexed = any(type(item) is dict or type(item) is list for item in value)
        for at, item in enumerate(value):
            yield from _bracketed(f"{name.removesuffix('[]')}[{at if indexed else ''}]", item, escaped)
    elif value is not None:
        yield name, escaped(scalar(value))


def field_pairs(name: str, value: Any, field: Field, escaped: Escape) -> Iterator[tuple[str, str]]:
    """The same for one property of a form."""
    if field.style:
        yield from pairs(name, value, field.style, field.explode, escaped)
    else:
        yield from (
            (name, each) for each in _members(value if type(value) is list else [value], True, escaped)
        )


def form(value: dict[str, Any], fields: dict[str, Field]) -> Iterator[tuple[str, str]]:
    for name, inner in value.items():
        field = fields.get(name, DEFAULT_FIELD)
        if inner is not None:
            for pair in field_pairs(name, inner, field, escape_in_query if field.allow_reserved else escape):
                check_own(pair[0], name, value)
                yield pair


def check_own(key: str, name: str, others: Any) -> None:
    """An exploded object writes its keys as names. One must not stand in for another argument."""
    if key != name and key in others:
        raise Refused(f"{name!r} cannot have the key {key[:64]!r}, which is the name of something else.")
