"""The result of `search_tools`: enough to make the call, in few tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from dataplane.protocol.results import json_result
from toolway.catalog import Tool
from toolway.v1.retrieval_pb2 import Hit, Step

# The best hits come with their whole schemas, while those fit in the budget together.
WHOLE_SCHEMAS = 3
SCHEMA_BUDGET_BYTES = 5000
# The best hit is the one that is called four times in five, so its schema may be this large.
FIRST_SCHEMA_BYTES = 16 * 1024
# These keep any other hit to about 80 tokens. Required arguments get more room: no call works without them.
DESCRIPTION_CHARS = 160
BEST_DESCRIPTION_CHARS = 480
OPTIONAL_CHARS = 160
REQUIRED_CHARS = 600
ENUM_CHARS = 60
# Bounds the memory of the briefs that are kept.
CACHED_TOOLS = 8192

_UP_TO_A_SENTENCE_END = re.compile(r".*[.!?。](?<!\be\.g\.)(?<!\bi\.e\.)(?= |(?<=。))")


class _Definition(msgspec.Struct, rename="camel"):
    title: Any = ""
    description: Any = ""
    input_schema: Raw = Raw(b"{}")


class _Brief(NamedTuple):
    description: str
    longer_description: str
    arguments: str
    schema: Raw


class _Step(msgspec.Struct, omit_defaults=True):
    name: str
    supplies: str = ""
    alternative: str = ""


class _Entry(msgspec.Struct, omit_defaults=True, rename="camel"):
    name: str
    description: str
    arguments: str
    requires: list[_Step] = []
    input_schema: Raw | None = None


def search_reply(hits: Sequence[Hit], tools: Mapping[str, Tool], degraded: str) -> bytes:
    """The CallToolResult as JSON. A hit, step or alternative that is not in `tools` is left out."""
    entries: list[_Entry] = []
    spent = 0
    for hit in hits:
        if (tool := tools.get(hit.name)) is None:
            continue
        brief = _brief(tool.definition)
        entry = _Entry(hit.name, brief.description, brief.arguments, _steps(hit.requires, tools))
        if len(entries) < WHOLE_SCHEMAS:
            entry.description = brief.longer_description
            if spent + len(brief.schema) <= (SCHEMA_BUDGET_BYTES if entries else FIRST_SCHEMA_BYTES):
                entry.input_schema = brief.schema
                spent += len(brief.schema)
        entries.append(entry)
    found = {"tools": entries, "degraded": degraded} if degraded else {"tools": entries}
    return json_result(msgspec.json.encode(found))


def _steps(steps: Sequence[Step], tools: Mapping[str, Tool]) -> list[_Step]:
    return [
        _Step(step.name, step.supplies, step.alternative if step.alternative in tools else "")
        for step in steps
        if step.name in tools
    ]


@lru_cache(CACHED_TOOLS)
def _brief(encoded: bytes) -> _Brief:
    definition = msgspec.json.decode(encoded, type=_Definition)
    text = definition.description or definition.title
    text = " ".join(text[: 4 * BEST_DESCRIPTION_CHARS].split()) if isinstance(text, str) else ""
    schema = msgspec.json.decode(definition.input_schema)
    arguments = _members(schema, schema, nested=False)
    short, longer = _cut(text, DESCRIPTION_CHARS), _cut(text, BEST_DESCRIPTION_CHARS)
    return _Brief(short, longer, arguments, definition.input_schema)


def _cut(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    whole = _UP_TO_A_SENTENCE_END.match(text, 0, room + 1)
    return whole[0] if whole else text[: room - 1].rsplit(" ", 1)[0] + "…"


def _members(schema: Any, root: Any, *, nested: bool) -> str:
    """Such as `id: integer, tags?: string[], +3 more`: required ones first, and the others with a `?`."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return ""
    listed = schema.get("required")
    required = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
    shown: list[str] = []
    size = 0
    for name in sorted(properties, key=lambda name: name not in required):
        # A request body is spelled out, since it holds what the tool is about.
        kind = _type(properties[name], root, spell_out=not nested and (name in required or name == "body"))
        member = f"{name}{'' if name in required else '?'}: {kind}"
        size += len(member) + 2
        if size > (REQUIRED_CHARS if not nested and (name in required or not shown) else OPTIONAL_CHARS):
            break
        shown.append(member)
    return ", ".join(shown + [f"+{len(properties) - len(shown)} more"] * (len(shown) < len(properties)))


def _type(schema: Any, root: Any, *, spell_out: bool, depth: int = 0) -> str:
    if not isinstance(schema, dict) or depth > 3:
        return "any"
    if isinstance(reference := schema.get("$ref"), str) and isinstance(shared := root.get("$defs"), dict):
        return _type(
            shared.get(reference.removeprefix("#/$defs/")), root, spell_out=spell_out, depth=depth + 1
        )
    values = schema.get("enum")
    values = values[:ENUM_CHARS] if isinstance(values, list) else []
    spelled = "|".join(one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values)
    if 0 < len(spelled) <= ENUM_CHARS:
        return spelled
    if spell_out and (members := _members(schema, root, nested=True)):
        return f"{{{members}}}"
    kind = schema.get("type")
    if kind == "array":
        return _type(schema.get("items"), root, spell_out=spell_out, depth=depth + 1) + "[]"
    if isinstance(kind, str | list):
        return "|".join(str(one) for one in ([kind] if isinstance(kind, str) else kind) if one != "null")
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if not isinstance(options, list):
        return "any"
    kinds = (
        _type(option, root, spell_out=spell_out and len(options) < 3, depth=depth + 1)
        for option in options[:4]
    )
    return "|".join(filter(None, dict.fromkeys(kinds)))
