"""The result of `search_tools`: enough to make the call, in few tokens."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec import Raw

from dataplane.builtins.search.briefs import brief_of, short_schema
from toolway.catalog import Tool
from toolway.v1.retrieval_pb2 import Hit, SearchResponse, Step

# The first hit is the one that is called four times in five, so its schema may be this large.
FIRST_SCHEMA_BYTES = 16 * 1024
# Where nothing seems to fit, the first hit is seldom called.
DOUBTED_SCHEMA_BYTES = 2 * 1024
# The best hits of the other phrases will be called too. Their schemas share this much room.
PHRASE_SCHEMAS_BYTES = 4 * 1024
# A hit with this score is a runner-up.
RUNNER_UP_SCORE = 0.1
# A reply grows to this size, but not past it, for a runner-up's schema or for the whole of a schema's prose.
SHORT_REPLY_BYTES = 4200
NO_HIT = "No tool matches. Try other words, or give `backend` alone to see what a backend offers."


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
    first_room = DOUBTED_SCHEMA_BYTES if found.doubt else FIRST_SCHEMA_BYTES
    entries = _entries(found.tools, tools, shared_by, first_room)
    remarks = {"doubt": found.doubt or ("" if entries else NO_HIT), "degraded": found.degraded}
    return msgspec.json.encode({key: text for key, text in remarks.items() if text} | {"tools": entries})


def _entries(
    hits: Sequence[Hit],
    tools: Mapping[str, Tool],
    shared_by: Callable[[str], frozenset[str]],
    first_room: int,
) -> list[Entry]:
    hits = [hit for hit in hits if hit.name in tools]
    briefs = [brief_of(tools[hit.name].definition, shared_by(tools[hit.name].backend)) for hit in hits]
    entries = [
        Entry(hit.name, brief.description, brief.arguments, _steps(hit.requires, tools))
        for hit, brief in zip(hits, briefs, strict=True)
    ]

    def give_schemas(places: list[int], room: int) -> None:
        for at in places:
            entry, brief = entries[at], briefs[at]
            entry.description = brief.longer_description
            if room > 0 and len(schema := short_schema(bytes(brief.schema))) <= room:
                entry.input_schema = schema
                room -= len(schema)
            else:
                entry.arguments = brief.longer_arguments

    def spare_room() -> int:
        return SHORT_REPLY_BYTES - len(msgspec.json.encode(entries))

    others = list(enumerate(hits))[1:]
    give_schemas([0] if hits else [], first_room)
    give_schemas([at for at, hit in others if hit.best_of], PHRASE_SCHEMAS_BYTES)
    for entry, brief in zip(entries, briefs, strict=True):
        if entry.input_schema and len(brief.schema) - len(entry.input_schema) <= max(spare_room(), 0):
            entry.input_schema = brief.schema
    give_schemas([at for at, hit in others if not hit.best_of and hit.score >= RUNNER_UP_SCORE], spare_room())
    return entries


def _steps(steps: Sequence[Step], tools: Mapping[str, Tool]) -> list[_Step]:
    return [
        _Step(step.name, step.supplies, step.alternative if step.alternative in tools else "")
        for step in steps
        if step.name in tools
    ]
