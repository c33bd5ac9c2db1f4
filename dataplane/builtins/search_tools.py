"""`search_tools`: asks the retrieval service, and checks each hit against the caller's rights."""

import asyncio
import heapq
import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from dataplane.builtins.base import Arguments, Builtin
from dataplane.builtins.search_reply import search_reply
from dataplane.errors import Refused
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.results import Result
from dataplane.routing.user_catalogs import load_user_catalogs
from toolway.catalog import Tool
from toolway.cluster.retrieval import RetrievalFailed, RetrievalRefused
from toolway.cluster.snapshot import is_behind
from toolway.net import rpc
from toolway.v1.retrieval_pb2 import Hit, SearchRequest, SearchResponse

DEFAULT_LIMIT = 15
MAX_LIMIT = 100
SEARCH_SPAN = "toolway.v1.Retrieval/Search"


class _Arguments(Arguments):
    query: Annotated[str, Meta(description="The task in plain words, or a tool's name")]
    limit: Annotated[int, Meta(ge=1)] | None = None
    backend: str | None = None


class SearchTools(Builtin[_Arguments]):
    name = "search_tools"
    description = (
        "Find tools for a task among many that are not listed. Call a tool's `requires` first, in order."
    )
    read_only = True
    arguments = _Arguments

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        if not asked.query.strip():
            raise Refused("`query` is empty. Give the task in plain words, or a tool's name.")
        view, limit = invocation.call.view, min(asked.limit or DEFAULT_LIMIT, MAX_LIMIT)
        await load_user_catalogs(view)
        request = SearchRequest(
            query=asked.query, limit=limit, backend=asked.backend or "", toolset=view.endpoint.name
        )
        try:
            found = await self._search(invocation, request)
        except RetrievalRefused as refusal:
            raise Refused(str(refusal)) from None
        except RetrievalFailed as failure:
            degraded = f"{failure}, so only names were matched."
            hits = await asyncio.to_thread(_by_name, asked, view.tools())
        else:
            behind = is_behind(found.version, view.config.snapshot.version)
            degraded = found.degraded or "The index is behind the latest config." * behind
            hits = [*_by_name(asked, view.personal_tools())[: limit // 3 + 1], *found.tools]
        # The retrieval service may hold another config, so the worker's own policy has the last word.
        hits = hits[:limit]
        steps = (name for hit in hits for step in hit.requires for name in (step.name, step.alternative))
        tools = {name: tool for name in {*steps, *(hit.name for hit in hits)} if (tool := view.tool(name))}
        return Result(search_reply(hits, tools, degraded))

    async def _search(self, invocation: Invocation, request: SearchRequest) -> SearchResponse:
        request.worker.labels.update(self.services.worker.labels)
        request.worker.allow_commands = self.services.worker.allow_commands
        token, trace = invocation.call.view.caller.token, invocation.record.trace
        context = trace.hop(SEARCH_SPAN, {"rpc.system.name": "grpc"}) if trace else {}
        metadata = (*(rpc.bearer(token) if token else ()), *context.items())
        found: SearchResponse = await self.services.retrieval.ask("Search", request, metadata)
        return found


def _by_name(asked: _Arguments, tools: Iterable[Tool]) -> list[Hit]:
    """For the tools that no index holds: those whose names hold the most words of the query."""
    words = list(dict.fromkeys(re.findall(r"[^\W_]{3,}", asked.query[:1000].lower())))[:16]
    names = (tool.listed for tool in tools if asked.backend in (None, "", tool.backend))
    scored = ((-sum(map(name.lower().__contains__, words)), len(name), name) for name in names)
    return [Hit(name=name) for score, _, name in heapq.nsmallest(MAX_LIMIT, scored) if score]
