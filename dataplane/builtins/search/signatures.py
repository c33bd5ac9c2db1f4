"""A tool's arguments in one line, such as `id: integer, body: {title: string}, tags?: string[], +3 more`."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from toolway.catalog.plan import BODY

# A call does not work without its required arguments, so they get this much room in any line.
REQUIRED_CHARS = 600
REQUIRED_MEMBERS_CHARS = 240
ENUM_CHARS = 60
# Bounds the work on a schema that refers to itself.
MAX_DEPTH = 3


class _Line(NamedTuple):
    # The whole schema, which holds what references point to.
    root: Any
    # The room for the optional members of each object.
    optional_chars: int


def signature(schema: Any, shared: Collection[str], optional_chars: int) -> str:
    """Required arguments come first and the body always shows. Those in `shared` come last of their kind."""
    return _members(schema, _Line(schema, optional_chars), shared, level=0)


def _members(schema: Any, line: _Line, shared: Collection[str], level: int) -> str:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return ""
    listed = schema.get("required")
    required = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    # A lone member is an envelope, such as `data`, and what it holds is what matters.
    is_envelope = level == 1 and len(properties) == 1
    shown: list[str] = []
    # The room that is left for required members, and for the others.
    room = {True: REQUIRED_CHARS if not level else REQUIRED_MEMBERS_CHARS, False: line.optional_chars}

    def place(name: str) -> tuple[int, bool]:
        return 1 if name == BODY else 0 if name in required else 2, name in shared

    for name in sorted(properties, key=place):
        always = is_envelope or (not level and name == BODY)
        if not always and room[name in required] <= 0:
            continue
        spell_out = always or (not level and name in required)
        kind = _type(properties[name], line, level + 1 if spell_out else None)
        member = f"{name}{'' if name in required else '?'}: {kind}"
        room[name in required] -= 0 if always else len(member) + 2
        if always or room[name in required] >= 0:
            shown.append(member)
    return ", ".join(shown + [f"+{len(properties) - len(shown)} more"] * (len(shown) < len(properties)))


def _type(schema: Any, line: _Line, level: int | None, depth: int = 0) -> str:
    """With a `level`, an object's members are spelled out."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return "any"
    if isinstance(reference := schema.get("$ref"), str) and isinstance(
        shared := line.root.get("$defs"), dict
    ):
        return _type(shared.get(reference.removeprefix("#/$defs/")), line, level, depth + 1)
    values = schema.get("enum")
    values = values[:ENUM_CHARS] if isinstance(values, list) else []
    spelled = "|".join(one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values)
    if 0 < len(spelled) <= ENUM_CHARS:
        return spelled
    if level and (members := _members(schema, line, (), level)):
        return f"{{{members}}}"
    kind = schema.get("type")
    if kind == "array":
        return _type(schema.get("items"), line, level, depth + 1) + "[]"
    if isinstance(kind, str | list):
        return "|".join(str(one) for one in ([kind] if isinstance(kind, str) else kind) if one != "null")
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if not isinstance(options, list):
        return "any"
    kinds = (_type(option, line, level if len(options) < 3 else None, depth + 1) for option in options[:4])
    return "|".join(filter(None, dict.fromkeys(kinds)))
