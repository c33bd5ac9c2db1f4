"""The arguments that a tool's schema, by `x-mcp-header`, has clients repeat in HTTP headers."""

from typing import Any, NamedTuple

import msgspec

from toolway.errors import UserError
from toolway.net.addresses import HTTP_TOKEN

_ANNOTATION = "x-mcp-header"
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples", "example")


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


def mirrors_in(definition: bytes) -> list[Mirror]:
    """For an MCP server's tool in a catalog, whose annotations have been checked."""
    if _ANNOTATION.encode() not in definition:
        return []
    return mirrors_of(msgspec.json.decode(definition).get("inputSchema"))


def mirrors_of(schema: Any) -> list[Mirror]:
    """Raises `UserError` for an annotation for which MCP 2026-07-28 has clients drop the tool."""
    mirrors: dict[str, Mirror] = {}
    # A part's path is None unless `properties` alone lead to it.
    waiting: list[tuple[Any, tuple[str, ...] | None]] = [(schema, ())]
    while waiting:
        part, path = waiting.pop()
        if isinstance(part, list):
            waiting += [(item, None) for item in part]
        if not isinstance(part, dict):
            continue
        if _ANNOTATION in part:
            name = part[_ANNOTATION]
            if not path or part.get("type") not in ("string", "integer", "boolean"):
                raise UserError(f"{_ANNOTATION} may mark only a string, integer or boolean property")
            if not isinstance(name, str) or not HTTP_TOKEN.fullmatch(name) or name.lower() in mirrors:
                raise UserError(f"{_ANNOTATION} {name!r} is not a header name, or is used twice")
            mirrors[name.lower()] = Mirror(f"Mcp-Param-{name}", path)
        for keyword, inner in part.items():
            if keyword == "properties" and path is not None and isinstance(inner, dict):
                waiting += [(each, (*path, key)) for key, each in reversed(inner.items())]
            elif keyword in _SCHEMAS_BY_NAME and isinstance(inner, dict):
                waiting += [(each, None) for each in inner.values()]
            elif keyword not in _VALUES:
                waiting.append((inner, None))
    return list(mirrors.values())
