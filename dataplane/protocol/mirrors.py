"""The HTTP headers in which a modern request repeats parts of its body."""

import base64
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# The parameter that `Mcp-Name` repeats, by method.
NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

_ANNOTATION = "x-mcp-header"
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PREFIX, _SUFFIX = "=?base64?", "?="


class Mirror(NamedTuple):
    """An argument that a tool's schema sends to a header too."""

    header: str
    path: tuple[str, ...]

    def value(self, arguments: Any) -> str | None:
        """The header's text before encoding, or None where there is no header."""
        for key in self.path:
            arguments = arguments.get(key) if isinstance(arguments, dict) else None
        if isinstance(arguments, bool):
            return str(arguments).lower()
        if isinstance(arguments, float) and arguments.is_integer():
            arguments = int(arguments)
        return str(arguments) if isinstance(arguments, str | int | float) else None


def encode_header(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not _is_wrapped(text):
        return text
    return f"{_PREFIX}{base64.b64encode(text.encode()).decode()}{_SUFFIX}"


def decode_header(value: str) -> str:
    """Raises ValueError for a wrapper that holds no base64 of UTF-8."""
    if _is_wrapped(value):
        return base64.b64decode(value[len(_PREFIX) : -len(_SUFFIX)], validate=True).decode()
    return value


def _is_wrapped(text: str) -> bool:
    return text.startswith(_PREFIX) and text.endswith(_SUFFIX)


def mirrors_of(schema: Any) -> list[Mirror]:
    """The mirrors that an input schema asks for. Raises ValueError for an annotation that is not allowed."""
    mirrors = []
    for path, part in _properties(schema, ()):
        if _ANNOTATION in part:
            name = part[_ANNOTATION]
            if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
                raise ValueError(f"{_ANNOTATION} of {'.'.join(path)} is not a header name")
            if part.get("type") not in ("string", "integer", "boolean"):
                raise ValueError(f"{_ANNOTATION} of {'.'.join(path)} needs a string, integer or boolean")
            mirrors.append(Mirror(f"Mcp-Param-{name}", path))
    if len({mirror.header.lower() for mirror in mirrors}) < len(mirrors):
        raise ValueError(f"two arguments have the same {_ANNOTATION}")
    return mirrors


def _properties(schema: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for name, part in properties.items() if isinstance(properties, dict) else ():
        if isinstance(part, dict):
            yield (*path, name), part
            yield from _properties(part, (*path, name))
