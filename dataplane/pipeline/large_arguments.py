"""What a helper process does with arguments that are too large for the event loop. They stay encoded."""

from collections.abc import Mapping
from typing import NamedTuple

from dataplane.backends.rest.request import Built, Requests
from dataplane.protocol.envelope import check_mirrors
from toolway.arguments import Arguments
from toolway.catalog import Tool
from toolway.catalog.mirrors import mirrors_in
from toolway.catalog.plan import BODY, decode_plan
from toolway.numbers import encode


class LargeArguments(NamedTuple):
    # Canonical.
    json: bytes
    # For a REST tool: its request, and the note on fields that its schema lacks.
    request: Built | None = None
    note: str = ""


def prepare(tool: Tool, raw: bytes, headers: Mapping[bytes, bytes] | None) -> LargeArguments:
    """`headers` are given where the request's `Mcp-Param-*` headers must match the arguments."""
    checker = Arguments(tool)
    arguments = checker.canonical(raw)
    if headers is not None:
        check_mirrors(mirrors_in(tool.definition), arguments, headers)
    if not tool.plan:
        return LargeArguments(encode(arguments))
    note = checker.fields.note(arguments.get(BODY)) if checker.fields else ""
    return LargeArguments(encode(arguments), Requests(decode_plan(tool.plan)).build(arguments), note)
