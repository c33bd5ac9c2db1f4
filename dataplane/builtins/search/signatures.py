"""A tool's arguments in one line, such as `id: integer, body: {title: string}, tags?: string[], +3 more`."""

from collections.abc import Collection
from typing import Any

import msgspec

from toolway.catalog.plan import BODY

# These keep a line to about 50 tokens. Required arguments get more room: no call works without them.
OPTIONAL_CHARS = 120
REQUIRED_CHARS = 600
ENUM_CHARS = 60
# Bounds the work on a schema that refers to itself.
MAX_DEPTH = 3


def signature(schema: Any, shared: Collection[str]) -> str:
    """Required arguments come first and the body always shows. Optional ones in `shared` come last."""
    return _members(schema, schema, shared, level=0)


def _members(schema: Any, root: Any, shared: Collection[str], level: int) -> str:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return ""
    listed = schema.get("required")
    required = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    # A lone member is an envelope, such as `data`, and what it holds is what matters.
    is_envelope = level == 1 and len(properties) == 1
    shown: list[str] = []
    # The room that is left for required members, and for the others.
    room = {True: REQUIRED_CHARS if not level else 2 * OPTIONAL_CHARS, False: OPTIONAL_CHARS}

    def place(name: str) -> tuple[int, bool]:
        return 1 if name == BODY else 0 if name in required else 2, name in shared

    for name in sorted(properties, key=place):
        always = is_envelope or (not level and name == BODY)
        if not always and room[name in required] <= 0:
            continue
        spell_out = always or (not level and name in required)
        kind = _type(properties[name], root, level + 1 if spell_out else None)
        member = f"{name}{'' if name in required else '?'}: {kind}"
        room[name in required] -= 0 if always else len(member) + 2
        if always or room[name in required] >= 0:
            shown.append(member)
    return ", ".join(shown + [f"+{len(properties) - len(shown)} more"] * (len(shown) < len(properties)))


def _type(schema: Any, root: Any, level: int | None, depth: int = 0) -> str:
    """With a `level`, an object's members are spelled out."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return "any"
    if isinstance(reference := schema.get("$ref"), str) and isinstance(shared := root.get("$defs"), dict):
        return _type(shared.get(reference.removeprefix("#/$defs/")), root, level, depth + 1)
    values = schema.get("enum")
    values = values[:ENUM_CHARS] if isinstance(values, list) else []
    spelled = "|".join(one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values)
    if 0 < len(spelled) <= ENUM_CHARS:
        return spelled
    if level and (members := _members(schema, root, (), level)):
        return f"{{{members}}}"
    kind = schema.get("type")
    if kind == "array":
        return _type(schema.get("items"), root, level, depth + 1) + "[]"
    if isinstance(kind, str | list):
        return "|".join(str(one) for one in ([kind] if isinstance(kind, str) else kind) if one != "null")
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if not isinstance(options, list):
        return "any"
    kinds = (_type(option, root, level if len(options) < 3 else None, depth + 1) for option in options[:4])
    return "|".join(filter(None, dict.fromkeys(kinds)))
