"""What search reads of a tool: its terms by field, and the texts that are embedded."""

import hashlib
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from retrieval_svc.text.actions import READ, actions_offered
from retrieval_svc.text.analysis import STOP_WORDS, keywords, sentences, terms, words
from toolway.catalog import Tool

# These three bound the time and memory that one tool can take, whatever its server sends.
MAX_DESCRIPTION_CHARS = 4096
MAX_ARGUMENTS = 200
MAX_FIELD_TERMS = 600
# Deeper schemas describe shared types, which say little about the tool.
MAX_SCHEMA_DEPTH = 3
# Enough for the tokens that a local model reads, and little to pay for at an endpoint.
MAX_EMBEDDED_CHARS = 600
MAX_SUMMARY_CHARS = 200
# The width of the table in which names are compared word by word.
MAX_NAME_WORDS = 8
# A shorter word of a name is seldom several words run together.
MIN_JOINED_CHARS = 10

_MARKUP = re.compile(r"</?[a-zA-Z][^<>]{0,200}>|https?://\S+")
# A sentence that opens so, or says so of the tool itself and not of one of its arguments.
_DEPRECATED = re.compile(
    r"(?:^|\. |\()\W{0,4}deprecated\W{0,2}[.:)]"
    r"|\b(?:this \w+|api) (?:is|has been) (?:now )?\W{0,2}deprecated",
    re.IGNORECASE | re.MULTILINE,
)
_MARKED_DEPRECATED = re.compile(r"^\W*deprecated\W+", re.IGNORECASE)
_PRERELEASE = re.compile(r"v\d+(?:alpha|beta)\d*")
# All that `_walk` follows. Most arguments have none of it.
_WALKED = frozenset({"enum", "const", "properties", "$defs", "items", "anyOf", "oneOf", "allOf"})


class Field(IntEnum):
    NAME = 0
    BACKEND = 1
    # The title and the first sentence.
    SUMMARY = 2
    DESCRIPTION = 3
    # Their names and enum values.
    ARGUMENTS = 4
    ARGUMENT_DESCRIPTIONS = 5


class Traits(NamedTuple):
    """What counts for or against a tool, whatever the words of a query. Each fits in a byte."""

    # The bits of `text.actions`.
    actions: int
    deprecated: bool
    prerelease: bool


@dataclass(frozen=True, slots=True)
class ToolDocument:
    # One list for each `Field`.
    fields: tuple[list[str], ...]
    # The words that say what the tool does, in order: those of its name, if it has any.
    name_words: list[str]
    summary: str
    traits: Traits


def content_hash(tool: Tool, about: str) -> int:
    """Names a tool in the engines. It changes exactly when the tool must be indexed again."""
    content = f"{tool.listed}\0{tool.name}\0{about}\0".encode() + tool.definition
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1


def read(tool: Tool, about: str) -> ToolDocument:
    """`about` is what the catalog and the config say of the tool's backend."""
    definition = msgspec.json.decode(tool.definition)
    title, description = _prose(definition)
    first, *rest = sentences(description) or [title]
    names: list[str] = []
    notes: list[str] = []
    _walk(definition.get("inputSchema"), 0, names, notes)
    spelled = [tool.name, *_run_together(tool, title or first)]
    fields = (spelled, [tool.backend], dict.fromkeys([title, first]), [*rest, about], names, notes)
    summary = " ".join(first.split())
    name = _name(tool, title or first)
    return ToolDocument(
        fields=tuple(terms(" ".join(texts)[: MAX_FIELD_TERMS * 16])[:MAX_FIELD_TERMS] for texts in fields),
        name_words=[word for word in name if word not in STOP_WORDS][:MAX_NAME_WORDS],
        summary=summary if len(summary) <= MAX_SUMMARY_CHARS else summary[: MAX_SUMMARY_CHARS - 1] + "…",
        traits=_traits(definition, name, summary),
    )


def _traits(definition: dict[str, Any], name: list[str], summary: str) -> Traits:
    hints = definition.get("annotations")
    reads = isinstance(hints, dict) and hints.get("readOnlyHint") is True
    description = _string(definition, "description")[:MAX_DESCRIPTION_CHARS]
    return Traits(
        actions=READ if reads else actions_offered(name, summary),
        deprecated="deprecated" in name
        or bool(_MARKED_DEPRECATED.match(description) or _DEPRECATED.search(description)),
        prerelease=any(map(is_prerelease, name)),
    )


def is_prerelease(word: str) -> bool:
    return bool(_PRERELEASE.fullmatch(word))


def texts_to_embed(tool: Tool) -> tuple[str, str]:
    """The tool's name with its backend's, and its description."""
    title, description = _prose(msgspec.json.decode(tool.definition))
    label = " ".join(words(tool.backend) + _name(tool, title or [*sentences(description), ""][0]))
    return label, " ".join((description or title).split())[:MAX_EMBEDDED_CHARS] or label


def _prose(definition: dict[str, Any]) -> tuple[str, str]:
    title = _string(definition, "title") or _string(definition.get("annotations"), "title")
    description = _string(definition, "description")[:MAX_DESCRIPTION_CHARS]
    return title[:MAX_SUMMARY_CHARS], _MARKUP.sub(" ", _MARKED_DEPRECATED.sub("", description))


def _name(tool: Tool, summary: str) -> list[str]:
    """The words of a tool's name. For a name that says nothing, the start of its summary."""
    said = [word for word in words(tool.name[:MAX_SUMMARY_CHARS]) if not _is_opaque(word)]
    return [part for word in said for part in _apart(word, summary)] or keywords(summary)[:MAX_NAME_WORDS]


def _run_together(tool: Tool, summary: str) -> list[str]:
    """The words that a tool's name holds without any mark between them."""
    split = (_apart(word, summary) for word in words(tool.name[:MAX_SUMMARY_CHARS]))
    return [part for parts in split if len(parts) > 1 for part in parts]


def _apart(word: str, summary: str) -> list[str]:
    """Splits words that were run together, as in "listopenorders", if the summary has them all."""
    if len(word) < MIN_JOINED_CHARS or word in (known := words(summary[:MAX_SUMMARY_CHARS])):
        return [word]
    # For each length of the word's start that known words make up, those words.
    starts: dict[int, list[str]] = {0: []}
    for at in range(len(word)):
        for part in known if at in starts else ():
            if len(part) > 1 and word.startswith(part, at):
                starts.setdefault(at + len(part), [*starts[at], part])
    return starts.get(len(word), [word])


def _is_opaque(word: str) -> bool:
    """A hash or serial number."""
    return len(word) > 5 and sum(map(str.isdigit, word)) > 2


def _string(holder: Any, key: str) -> str:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, str) else ""


def _walk(schema: Any, depth: int, names: list[str], notes: list[str]) -> None:
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH or len(notes) > MAX_ARGUMENTS:
        return
    notes.append(_string(schema, "description"))
    if _WALKED.isdisjoint(schema):
        return
    if isinstance(values := schema.get("enum", [schema.get("const")]), list):
        names += [value for value in values[:MAX_ARGUMENTS] if isinstance(value, str)]
    for key in ("properties", "$defs"):
        if isinstance(members := schema.get(key), dict):
            names += members
            for member in members.values():
                _walk(member, depth + 1, names, notes)
    _walk(schema.get("items"), depth, names, notes)
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(options := schema.get(key), list):
            for option in options:
                _walk(option, depth, names, notes)
