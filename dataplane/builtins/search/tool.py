"""`search_tools`: asks the retrieval service, and checks each hit against the caller's rights."""

import asyncio
import heapq
import re
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Annotated

from msgspec import Meta

from dataplane.builtins.base import Arguments, Builtin
from dataplane.builtins.inventory import MAX_NAME_CHARS, Inventory
from dataplane.builtins.search.briefs import brief_of
from dataplane.builtins.search.overview import overview
from dataplane.builtins.search.reply import reply_of
from dataplane.errors import Refused
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.results import Result, json_result
from dataplane.routing.user_catalogs import load_user_catalogs
from dataplane.routing.view import View
from toolway.catalog import Tool
from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.limits import MAX_PERSONAL_TOOLS
from toolway.cluster.retrieval import RetrievalFailed, RetrievalRefused
from toolway.cooperative import paced
from toolway.net import rpc
from toolway.v1.retrieval_pb2 import Hit, PersonalTool, SearchRequest, SearchResponse

# Bounds the part of the model's context that one search can take.
MAX_LIMIT = 100
MAX_PHRASES = 8
# How many hits are given while only names can be matched.
NAME_MATCHES = 15
# Room for the backends' names. The whole description must stay under the 1,024 characters that OpenAI takes.
BACKENDS_CHARS = 400
SEARCH_SPAN = "toolway.v1.Retrieval/Search"


class _Arguments(Arguments):
    queries: list[str] | None = None
    query: Annotated[str, Meta(description="In place of `queries`: any text, or a tool's name")] = ""
    from_scratch: Annotated[bool, Meta(description="Inputs do not exist yet: `requires` creates them")] = (
        False
    )
    backend: Annotated[str | None, Meta(description="Search only this one. Alone: its overview")] = None
    limit: Annotated[int, Meta(ge=1)] | None = None

    @property
    def phrases(self) -> list[str]:
        return [phrase for phrase in (self.query, *(self.queries or ())) if phrase.strip()]


class SearchTools(Builtin[_Arguments]):
    name = "search_tools"
    description = (
        "Find tools among many that are not listed. Services (backends): {backends}. "
        'In `queries`, give 1 to 6 short English phrases, each "service action object" in the words of that '
        "service's API reference, without names or values. Give one for each step, look-ups of ids included, "
        "the most important first. Where unsure, add another wording or service. "
        "A hit's `requires` names tools that supply its arguments: use them only for values that you lack. "
        "An `alternative` creates a new thing instead."
    )
    read_only = True
    arguments = _Arguments

    @classmethod
    def describe(cls, tools: Sequence[Tool]) -> str:
        return cls.description.format(backends=_named(Counter(tool.backend for tool in tools)))

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        view, phrases = invocation.call.view, asked.phrases
        if not phrases and not asked.backend:
            raise Refused("Give `queries` with one phrase for each step, a `query`, or a `backend` alone.")
        if len(phrases) > MAX_PHRASES:
            raise Refused(f"A search takes at most {MAX_PHRASES} phrases. Search again for the other steps.")
        await load_user_catalogs(view)
        inventory = Inventory.of(view)
        if asked.backend and asked.backend not in inventory.backends:
            sizes = Counter({name: len(tools) for name, tools in inventory.backends.items()})
            hint = inventory.backend_meant(asked.backend) or f" Choose from: {_named(sizes)}."
            raise Refused(f"Unknown backend: {asked.backend[:MAX_NAME_CHARS]}.{hint}")
        if asked.backend and not phrases:
            reply = await _overview(view, inventory, asked.backend)
        else:
            reply = await self._hits(invocation, asked, inventory)
        return Result(json_result(reply))

    async def _hits(self, invocation: Invocation, asked: _Arguments, inventory: Inventory) -> bytes:
        view, limit = invocation.call.view, min(asked.limit or 0, MAX_LIMIT)
        personal = [tool for tool in view.personal_tools() if asked.backend in (None, "", tool.backend)]
        request = SearchRequest(
            limit=limit,
            backend=asked.backend or "",
            toolset=view.endpoint.name,
            from_scratch=asked.from_scratch,
            personal_tools=searched_personal_tools(personal, asked.phrases),
        )
        if asked.queries:
            request.queries.extend(asked.phrases)
        else:
            request.query = asked.query
        try:
            found = await self._search(invocation, request)
        except RetrievalRefused as refusal:
            raise Refused(str(refusal)) from None
        except RetrievalFailed as failure:
            scope = inventory.backends[asked.backend] if asked.backend else view.tools()
            matches = await asyncio.to_thread(_by_name, asked.phrases, scope, limit or NAME_MATCHES)
            hits = [Hit(name=tool.listed) for tool in matches]
            found = SearchResponse(tools=hits, degraded=f"{failure}, so only names were matched.")
        else:
            if not found.degraded and ConfigVersion(found.version).is_behind(view.config.snapshot.version):
                found.degraded = "The index is behind the latest config."
        if found.doubt or not found.tools:
            invocation.record.doubted = "; ".join(asked.phrases)
        # The retrieval service may hold another config, so the worker's own policy has the last word.
        return reply_of(found, view.shown_tool, inventory.shared_parameters)

    async def _search(self, invocation: Invocation, request: SearchRequest) -> SearchResponse:
        request.worker.CopyFrom(self.services.worker)
        token, trace = invocation.call.view.caller.token, invocation.record.trace
        context = trace.hop(SEARCH_SPAN, {"rpc.system.name": "grpc"}) if trace else {}
        metadata = (*(rpc.bearer(token) if token else ()), *context.items())
        found: SearchResponse = await self.services.retrieval.ask("Search", request, metadata)
        return found


def _named(sizes: Counter[str]) -> str:
    """The backends' names. Where they do not all fit, those with the most tools."""
    largest = sorted(sizes, key=lambda name: (-sizes[name], name))
    fitting = bisect(list(accumulate(len(name) + 2 for name in largest)), BACKENDS_CHARS)
    more = f" and {len(sizes) - fitting} more" if fitting < len(sizes) else ""
    return (", ".join(sorted(largest[:fitting])) or "none") + more


async def _overview(view: View, inventory: Inventory, backend: str) -> bytes:
    snapshot = view.config.snapshot
    catalog = snapshot.catalogs.get(backend)
    about = snapshot.backends[backend].description or (catalog and (catalog.description or catalog.title))
    guards, tools = view.guards, inventory.backends[backend]
    # Guards run on the event loop alone.
    about = guards.shown_text(backend, about or "")
    if guards:
        tools = [shown async for tool in paced(tools) if (shown := guards.shown(tool))]
    reply = await asyncio.to_thread(
        lambda: overview(backend, about, tools, inventory.shared_parameters(backend))
    )
    # The names of the groups come from tags and paths, which are not part of any definition.
    return guards.shown_json(backend, reply) or overview(backend, about, (), frozenset())


def searched_personal_tools(tools: Sequence[Tool], phrases: Sequence[str]) -> list[PersonalTool]:
    """A caller's own tools as the retrieval service takes them. Of too many, those whose names fit best."""
    if len(tools) > MAX_PERSONAL_TOOLS:
        tools = _by_name(phrases, tools, MAX_PERSONAL_TOOLS)
    return list(map(_personal, tools))


def _personal(tool: Tool) -> PersonalTool:
    description = brief_of(tool.definition, frozenset()).longer_description
    return PersonalTool(
        name=tool.listed, backend=tool.backend, description=description, read_only=tool.read_only
    )


def _by_name(phrases: Sequence[str], tools: Sequence[Tool], limit: int) -> list[Tool]:
    """The tools whose names hold the most words of a phrase. The phrases take turns."""
    names = [tool.listed.lower() for tool in tools]
    rankings = []
    for phrase in phrases:
        words = list(dict.fromkeys(re.findall(r"[^\W_]{3,}", phrase[:1000].lower())))[:16]
        scored = ((-sum(map(name.__contains__, words)), len(name), at) for at, name in enumerate(names))
        rankings.append([at for score, _, at in heapq.nsmallest(limit, scored) if score])
    turns = dict.fromkeys(at for row in zip_longest(*rankings) for at in row if at is not None)
    return [tools[at] for at in turns][:limit]
