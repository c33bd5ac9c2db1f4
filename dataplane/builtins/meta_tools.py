"""The four tools through which an agent finds and calls all the others."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Raw

from dataplane.builtins.search_reply import search_reply
from dataplane.calls.call import Call
from dataplane.errors import Refused
from dataplane.gateway import Gateway
from dataplane.pipeline import select
from dataplane.pipeline.tools import find_tool, invoke
from dataplane.protocol.jsonrpc import Json, encode
from dataplane.protocol.results import fit_definition
from dataplane.routing.user_catalogs import load_personal
from toolway.catalog import Tool
from toolway.cluster.snapshot import is_behind
from toolway.v1.retrieval_pb2 import Hit, SearchRequest

DEFAULT_LIMIT = 15
MAX_LIMIT = 100
SEARCH_SPAN = "toolway.v1.Retrieval/Search"

T = TypeVar("T")


def _definition(name: str, description: str, read_only: bool, /, **properties: dict[str, Any]) -> bytes:
    schema = {"type": "object", "properties": properties, "required": [next(iter(properties))]}
    hints = {"annotations": {"readOnlyHint": True}} if read_only else {}
    return encode({"name": name, "description": description, "inputSchema": schema} | hints)


_TEXT = {"type": "string"}
_CALL: dict[str, Any] = {
    "name": _TEXT,
    "arguments": {"type": "object"},
    "select": _TEXT | {"description": "JMESPath that keeps part of a JSON result"},
}
DEFINITIONS = [
    _definition(
        "search_tools",
        "Find tools for a task among many that are not listed. Call a tool's `requires` first, in order.",
        True,
        query=_TEXT | {"description": "The task in plain words, or a tool's name"},
        limit={"type": "integer", "default": DEFAULT_LIMIT},
        backend=_TEXT,
    ),
    _definition("describe_tool", "Get a tool's whole definition.", True, name=_TEXT),
    _definition("call_tool", "Call a tool that search_tools found.", False, **_CALL),
]
READ_ONLY_DEFINITION = _definition(
    "call_read_only_tool", "As call_tool, for tools marked read-only.", True, **_CALL
)


class _Search(msgspec.Struct, forbid_unknown_fields=True):
    query: Annotated[str, msgspec.Meta(pattern=r"\S")]
    limit: Annotated[int, msgspec.Meta(ge=1)] | None = None
    backend: str | None = None


class _Describe(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class _Invoke(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: Raw = Raw()
    select: str | None = None


def _read(raw: Raw | None, kind: type[T]) -> T:
    try:
        # Models write 5.0 or "5" for 5.
        return msgspec.json.decode(raw or b"{}", type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as fault:
        fields = ", ".join(kind.__struct_fields__)  # type: ignore[attr-defined]
        raise Refused(f"Invalid arguments: {fault}. This tool takes {fields}.") from None


async def _tool(call: Call, name: str) -> Tool:
    tool = call.view.tool(name) or await find_tool(call, name)
    if tool is None:
        call.name, call.outcome = name, "unknown"
        raise Refused(f"Unknown tool: {name}. Use search_tools to find one.")
    return tool


async def _search(gateway: Gateway, call: Call, raw: Raw | None) -> Json:
    asked, view = _read(raw, _Search), call.view
    limit = min(asked.limit or DEFAULT_LIMIT, MAX_LIMIT)
    call.arguments = raw
    await load_personal(view)
    request = SearchRequest(
        query=asked.query, limit=limit, backend=asked.backend or "", toolset=view.endpoint.name
    )
    context = call.trace.hop(SEARCH_SPAN, {"rpc.system.name": "grpc"}) if call.trace else {}
    try:
        found = await gateway.retrieval.search(request, call.caller, context)
    except ValueError as refusal:
        raise Refused(str(refusal)) from None
    if found is None:
        degraded = "The retrieval service is unreachable, so only names were matched."
        hits = _by_name(asked, view.tools())
    else:
        behind = is_behind(found.version, view.config.snapshot.version)
        degraded = found.degraded or "The index is behind the latest config." * behind
        hits = [*_by_name(asked, view.personal_tools())[: limit // 3 + 1], *found.tools]
    # The retrieval service may hold another config, so the worker's own policy has the last word.
    hits = hits[:limit]
    steps = (name for hit in hits for step in hit.requires for name in (step.name, step.alternative))
    tools = {name: tool for name in {*steps, *(hit.name for hit in hits)} if (tool := view.tool(name))}
    return call.fit(search_reply(hits, tools, degraded))


def _by_name(asked: _Search, tools: Iterable[Tool]) -> list[Hit]:
    """For the tools that no index holds: those whose names hold the most words of the query."""
    words = list(dict.fromkeys(re.findall(r"[^\W_]{3,}", asked.query[:1000].lower())))[:16]
    names = (tool.listed for tool in tools if asked.backend in (None, "", tool.backend))
    scored = sorted((-sum(map(name.lower().__contains__, words)), len(name), name) for name in names)
    return [Hit(name=name) for score, _, name in scored[:MAX_LIMIT] if score]


async def _describe(gateway: Gateway, call: Call, raw: Raw | None) -> Json:
    tool = await _tool(call, _read(raw, _Describe).name)
    call.arguments = raw
    whole = msgspec.structs.replace(
        tool, definition=fit_definition(tool.detail or tool.definition, call.client.revision)
    )
    definition = whole.named(tool.listed)
    content = [{"type": "text", "text": definition.decode()}]
    return call.fit(encode({"content": content, "structuredContent": Raw(definition)}))


async def _call(gateway: Gateway, call: Call, raw: Raw | None, *, read_only: bool = False) -> Json:
    asked = _read(raw, _Invoke)
    tool = await _tool(call, asked.name)
    if read_only and not tool.trusted_read_only:
        call.name, call.outcome = tool.listed, "denied"
        raise Refused(f"{asked.name} is not marked read-only. Use call_tool.")
    if asked.select:
        select.check(asked.select)
    result = await invoke(gateway, call, tool, _inner_arguments(asked.arguments), direct=False)
    return call.fit(select.select(bytes(result), asked.select)) if asked.select else result


def _inner_arguments(raw: Raw) -> bytes | None:
    """Some clients send an open object as a string of JSON."""
    arguments = bytes(raw)
    try:
        if arguments.startswith(b'"'):
            arguments = bytes(msgspec.json.decode(msgspec.json.decode(arguments).strip() or "{}", type=Raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        arguments = b"?"
    if arguments in (b"", b"null"):
        return None
    if not arguments.startswith(b"{"):
        raise Refused('"arguments" must be an object.')
    return arguments


async def _call_read_only(gateway: Gateway, call: Call, raw: Raw | None) -> Json:
    return await _call(gateway, call, raw, read_only=True)


META_TOOLS: dict[str, Callable[[Gateway, Call, Raw | None], Awaitable[Json]]] = {
    "search_tools": _search,
    "describe_tool": _describe,
    "call_tool": _call,
    "call_read_only_tool": _call_read_only,
}
