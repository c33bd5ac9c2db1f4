"""The result of `search_tools`: enough to make the call, in few tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from dataplane.builtins.search.sentences import opening, sentences_of
from dataplane.builtins.search.signatures import signature
from toolway.catalog import Tool
from toolway.v1.retrieval_pb2 import Hit, SearchResponse, Step

# The first hit is the one that is called four times in five, so its schema may be this large.
FIRST_SCHEMA_BYTES = 16 * 1024
# The best hits of the other phrases will be called too. Their schemas share this much room.
PHRASE_SCHEMAS_BYTES = 8 * 1024
# A runner-up gets its schema if it has this score, and only while the whole reply stays this short.
RUNNER_UP_SCORE = 0.1
SHORT_REPLY_BYTES = 4000
# A hit that is likely to be called gets the longer description.
DESCRIPTION_CHARS = 120
LONGER_DESCRIPTION_CHARS = 320
# Only this much of a description is cleaned, which bounds the work on a huge one.
READ_CHARS = 2000
# Bounds the memory of the briefs that are kept.
CACHED_TOOLS = 8192
NO_HIT = "No tool matches. Try other words, or give `backend` alone to see what a backend offers."


class _Definition(msgspec.Struct, rename="camel"):
    title: Any = ""
    description: Any = ""
    input_schema: Raw = Raw(b"{}")


class Brief(NamedTuple):
    description: str
    longer_description: str
    arguments: str
    schema: Raw


class _Step(msgspec.Struct, omit_defaults=True):
    name: str
    supplies: str = ""
    alternative: str = ""


class Entry(msgspec.Struct, omit_defaults=True, rename="camel"):
    name: str
    description: str
    arguments: str
    requires: list[_Step] = []
    input_schema: Raw | None = None


def reply_of(
    found: SearchResponse, find: Callable[[str], Tool | None], shared_by: Callable[[str], frozenset[str]]
) -> bytes:
    """The reply as JSON. A hit, step or alternative that `find` does not give is left out.

    `shared_by` gives the parameters that many tools of a backend take.
    """
    steps = (name for hit in found.tools for step in hit.requires for name in (step.name, step.alternative))
    tools = {name: tool for name in {*steps, *(hit.name for hit in found.tools)} if (tool := find(name))}
    entries = _entries(found.tools, tools, shared_by)
    remarks = {"doubt": found.doubt or ("" if entries else NO_HIT), "degraded": found.degraded}
    return msgspec.json.encode({key: text for key, text in remarks.items() if text} | {"tools": entries})


def _entries(
    hits: Sequence[Hit], tools: Mapping[str, Tool], shared_by: Callable[[str], frozenset[str]]
) -> list[Entry]:
    hits = [hit for hit in hits if hit.name in tools]
    briefs = [brief_of(tools[hit.name].definition, shared_by(tools[hit.name].backend)) for hit in hits]
    entries = [
        Entry(hit.name, brief.description, brief.arguments, _steps(hit.requires, tools))
        for hit, brief in zip(hits, briefs, strict=True)
    ]

    def spell_out(places: list[int], room: int) -> None:
        for at in places:
            entries[at].description = briefs[at].longer_description
            if len(briefs[at].schema) <= room:
                entries[at].input_schema = briefs[at].schema
                room -= len(briefs[at].schema)

    others = list(enumerate(hits))[1:]
    spell_out([0] if hits else [], FIRST_SCHEMA_BYTES)
    spell_out([at for at, hit in others if hit.best_of], PHRASE_SCHEMAS_BYTES)
    runners_up = [at for at, hit in others if not hit.best_of and hit.score >= RUNNER_UP_SCORE]
    spell_out(runners_up, SHORT_REPLY_BYTES - len(msgspec.json.encode(entries)))
    return entries


def _steps(steps: Sequence[Step], tools: Mapping[str, Tool]) -> list[_Step]:
    return [
        _Step(step.name, step.supplies, step.alternative if step.alternative in tools else "")
        for step in steps
        if step.name in tools
    ]


@lru_cache(CACHED_TOOLS)
def brief_of(encoded: bytes, shared: frozenset[str]) -> Brief:
    definition = msgspec.json.decode(encoded, type=_Definition)
    text = definition.description or definition.title
    sentences = sentences_of(text[:READ_CHARS]) if isinstance(text, str) else []
    return Brief(
        opening(sentences, DESCRIPTION_CHARS),
        opening(sentences, LONGER_DESCRIPTION_CHARS),
        signature(msgspec.json.decode(definition.input_schema), shared),
        definition.input_schema,
    )
