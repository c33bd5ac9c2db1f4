"""One tool as a search shows it, in a short form and in a longer one for a likely hit."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from dataplane.builtins.search.signatures import signature
from toolway.catalog.sentences import READ_CHARS, opening, sentences_of

# The room for each description inside a schema that is shortened.
FIELD_DESCRIPTION_CHARS = 120
# An unlikely hit needs only to be recognized, so its description and optional arguments get little room.
DESCRIPTION_CHARS = 90
LONGER_DESCRIPTION_CHARS = 240
OPTIONAL_CHARS = 40
LONGER_OPTIONAL_CHARS = 140
# Bounds the memory of the briefs and the shortened schemas that are kept.
CACHED_TOOLS = 8192
CACHED_SCHEMAS = 1024
# A larger schema would fit no reply even when shortened, and the work would hold up other calls.
MAX_SHORTENED_BYTES = 48 * 1024
# Deeper parts of a schema are left as they are, which bounds the recursion.
MAX_SCHEMA_DEPTH = 32

# The keywords that hold further schemas. Any other may hold data, in which a "description" is no prose.
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "additionalProperties", "allOf", "anyOf", "oneOf")


class _Definition(msgspec.Struct, rename="camel"):
    title: Any = ""
    description: Any = ""
    input_schema: Raw = Raw(b"{}")


class Brief(NamedTuple):
    description: str
    longer_description: str
    arguments: str
    longer_arguments: str
    schema: Raw


@lru_cache(CACHED_TOOLS)
def brief_of(encoded: bytes, shared: frozenset[str]) -> Brief:
    definition = msgspec.json.decode(encoded, type=_Definition)
    text = definition.description or definition.title
    sentences = sentences_of(text) if isinstance(text, str) else []
    schema = msgspec.json.decode(definition.input_schema)
    return Brief(
        opening(sentences, DESCRIPTION_CHARS),
        opening(sentences, LONGER_DESCRIPTION_CHARS),
        signature(schema, shared, OPTIONAL_CHARS),
        signature(schema, shared, LONGER_OPTIONAL_CHARS),
        definition.input_schema,
    )


@lru_cache(CACHED_SCHEMAS)
def short_schema(schema: bytes) -> Raw:
    """The schema with every field and constraint, and with only the start of each long description."""
    if len(schema) > MAX_SHORTENED_BYTES:
        return Raw(schema)
    return Raw(msgspec.json.encode(_shortened(msgspec.json.decode(schema))))


def _shortened(schema: Any, depth: int = 0) -> Any:
    if depth > MAX_SCHEMA_DEPTH or not isinstance(schema, dict | list):
        return schema
    if isinstance(schema, list):
        return [_shortened(one, depth + 1) for one in schema]
    short = dict(schema)
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            short[key] = {name: _shortened(one, depth + 1) for name, one in value.items()}
        elif key in _SCHEMAS:
            short[key] = _shortened(value, depth + 1)
        elif key == "description" and isinstance(value, str) and len(value) > FIELD_DESCRIPTION_CHARS:
            short[key] = _start_of(value)
    return short


def _start_of(description: str) -> str:
    """Ends in an ellipsis where more was said, so that a model knows to ask `describe_tool`."""
    sentences = sentences_of(description)
    start = opening(sentences, FIELD_DESCRIPTION_CHARS)
    is_whole = start == " ".join(sentences) and len(description) <= READ_CHARS
    return start if is_whole or start.endswith("…") else f"{start} …"
