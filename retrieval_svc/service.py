"""The Retrieval API: who is asking, what they may see, and the cache of their searches."""

import hmac
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import grpc
import msgspec

from retrieval_svc.chains.service import explain_chain
from retrieval_svc.index.personal import PersonalIndex
from retrieval_svc.index.scope import Scope
from retrieval_svc.indexing.indexer import Indexer
from retrieval_svc.ranking.query import MAX_QUERY_CHARS
from retrieval_svc.ranking.ranker import Ranker
from retrieval_svc.search import DEFAULT_LIMIT, Knowledge, Search
from retrieval_svc.text.document import MAX_EMBEDDED_CHARS
from retrieval_svc.turns import OverShare, Turns
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.cluster.limits import MAX_PERSONAL_TOOLS
from toolway.cluster.members import Placement
from toolway.cluster.snapshot import Snapshot
from toolway.errors import UserError
from toolway.identity import Authenticator, Caller, IssuerUnavailable, Unauthenticated
from toolway.identity.ended_sign_ins import EndedSignIns
from toolway.net import rpc
from toolway.options import RetrievalOptions
from toolway.policy import Access, caller_named
from toolway.secrets.cluster_tokens import values
from toolway.telemetry import metrics, traces
from toolway.v1.knowledge_pb2 import ExplainRequest, ExplainResponse
from toolway.v1.retrieval_pb2 import PersonalTool, SearchRequest, SearchResponse
from toolway.v1.retrieval_pb2_grpc import RetrievalServicer
from toolway.v1.status_pb2 import Report

Context = grpc.aio.ServicerContext[Any, Any]

# Each phrase costs a ranking of its own.
MAX_PHRASES = 8
# Bounds the time to read the name of a caller's own tool.
MAX_NAME_CHARS = 256
# A greater limit gives this many. It bounds the candidates scored, and the size of a reply.
MAX_LIMIT = 200
# These bound the memory of the caches: some 30 MB of results, and 9 bytes a tool for each scope.
MAX_CACHED_HITS = 60_000
MAX_CACHED_QUERY_CHARS = 4096
MAX_SCOPES = 256
# Each list of personal tools takes up to 3 kB a tool.
MAX_PERSONAL_LISTS = 64

_DURATIONS = metrics.durations("toolway.search.duration", "Of a search.", "toolway.outcome")


@dataclass(slots=True, eq=False)
class _Version:
    """All that a result depends on. Its caches go when any of that changes, so they are never stale."""

    access: Access
    ranker: Ranker
    knowledge: Knowledge
    scopes: dict[Hashable, Scope] = field(default_factory=dict)
    personal: dict[Hashable, PersonalIndex] = field(default_factory=dict)
    # Least recently used first.
    results: OrderedDict[Hashable, SearchResponse] = field(default_factory=OrderedDict)
    cached_hits: int = 0

    def keep(self, key: Hashable, response: SearchResponse) -> None:
        if self.results.setdefault(key, response) is response:
            self.cached_hits += _weight(response)
        while self.cached_hits > MAX_CACHED_HITS:
            self.cached_hits -= _weight(self.results.popitem(last=False)[1])

    def personal_index(self, caller: Caller, tools: Sequence[PersonalTool]) -> PersonalIndex:
        """Threads that race for one may each build it, which does no harm."""
        key = (caller.subject, *(tool.SerializeToString() for tool in tools))
        return self.personal.get(key) or remember(
            self.personal, key, PersonalIndex(list(map(_tool_of, tools)), {}), MAX_PERSONAL_LISTS
        )


def _tool_of(sent: PersonalTool) -> Tool:
    name = sent.name.removeprefix(f"{sent.backend}__")
    definition = {"description": sent.description, "annotations": {"readOnlyHint": sent.read_only}}
    return Tool(
        backend=sent.backend,
        name=name,
        source=name,
        listed=sent.name,
        definition=msgspec.json.encode(definition),
    )


def _personal_tools(request: SearchRequest, scope: Scope) -> list[PersonalTool]:
    """One for each name, without those that the index has for this caller."""
    wanted = {
        tool.name: tool
        for tool in request.personal_tools
        if request.backend in ("", tool.backend) and not scope.holds(tool.name)
    }
    for tool in wanted.values():
        tool.description = tool.description[:MAX_EMBEDDED_CHARS]
    return list(wanted.values())


def _fault(phrases: Sequence[str], personal: Sequence[PersonalTool]) -> str:
    if len(phrases) > MAX_PHRASES:
        return f"The search has {len(phrases):,} phrases, and the limit is {MAX_PHRASES}."
    if (size := sum(map(len, phrases))) > MAX_QUERY_CHARS:
        return f"The query has {size:,} characters, and the limit is {MAX_QUERY_CHARS:,}."
    if len(personal) > MAX_PERSONAL_TOOLS:
        return f"The search has {len(personal):,} personal tools, and the limit is {MAX_PERSONAL_TOOLS:,}."
    if not all(0 < len(text) <= MAX_NAME_CHARS for tool in personal for text in (tool.name, tool.backend)):
        return f"A personal tool's name and backend must each have 1 to {MAX_NAME_CHARS} characters."
    return ""


def _weight(response: SearchResponse) -> int:
    """Its key, which may be a long query, counts as a result of the usual size."""
    return DEFAULT_LIMIT + len(response.tools)


class RetrievalService(RetrievalServicer):
    """Also the handlers of the config subscriber."""

    def __init__(self, options: RetrievalOptions, indexer: Indexer) -> None:
        self._options, self._indexer = options, indexer
        self._access = Access(Snapshot())
        self._authenticator = Authenticator(Snapshot(), options.public_url)
        self._version = _Version(self._access, indexer.index.ranker, indexer.knowledge)
        self._turns = Turns()
        self.ended_sign_ins = EndedSignIns()

    async def apply(self, snapshot: Snapshot) -> None:
        """Rights change here and now. The index follows."""
        authenticator = Authenticator(snapshot, self._options.public_url, self._authenticator)
        self.ended_sign_ins.apply(snapshot, authenticator)
        self._access, self._authenticator = Access(snapshot, self._access), authenticator
        self._indexer.follow(snapshot)

    def report(self) -> Report:
        return Report(index=self._indexer.report())

    async def Search(self, request: SearchRequest, context: Context) -> SearchResponse:
        started, outcome, given = time.perf_counter(), "refused", dict(context.invocation_metadata() or ())
        parent = traces.carrier(given.get("traceparent"), given.get("tracestate"))
        span, own = traces.start("toolway.v1.Retrieval/Search", "SERVER", parent, {"rpc.system.name": "grpc"})
        traces.current.set(own.get("traceparent", ""))
        try:
            response = await self._search(request, context)
            outcome = "degraded" if response.degraded else "ok"
            return response
        finally:
            _DURATIONS.record((outcome,), time.perf_counter() - started)
            traces.end(span, outcome if outcome == "refused" else "")

    async def _search(self, request: SearchRequest, context: Context) -> SearchResponse:
        caller = await self._caller(context, request.as_subject, request.as_groups)
        # A blank phrase keeps its place, since hits name phrases by their number.
        phrases = (
            (request.query, *request.queries) if request.query or not request.queries else request.queries
        )
        if fault := _fault(phrases, request.personal_tools):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        # Read before the version, so that neither claims more than the version holds.
        degraded, indexed = self._indexer.degraded(), self._indexer.indexed
        version = self._current()
        scope_key, scope = self._scope(version, caller, request)
        limit, own = min(request.limit, MAX_LIMIT), _personal_tools(request, scope)
        key = (scope_key, *phrases, limit, request.explain, request.from_scratch)
        if not degraded and not own and (cached := version.results.get(key)):
            version.results.move_to_end(key)
            return cached

        def search() -> SearchResponse:
            return Search(
                version.ranker,
                version.knowledge,
                scope,
                phrases,
                limit or DEFAULT_LIMIT,
                explain=request.explain,
                personal=version.personal_index(caller, own) if own else None,
            ).response(limit, from_scratch=request.from_scratch)

        try:
            response = await self._turns.run(caller.subject, search)
        except OverShare:
            message = "You have too many searches under way. Wait for their replies, and then search again."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        snapshot = version.access.snapshot
        # An engine may have failed during this very search.
        response.degraded = self._indexer.degraded() or degraded
        response.version = (snapshot if indexed.tools is snapshot.tools else indexed).version
        if not response.degraded and not own and sum(map(len, phrases)) <= MAX_CACHED_QUERY_CHARS:
            version.keep(key, response)
        return response

    async def Explain(self, request: ExplainRequest, context: Context) -> ExplainResponse:
        caller = await self._caller(context, request.as_subject)
        version = self._current()
        _, scope = self._scope(version, caller, SearchRequest())
        chain = explain_chain(version.knowledge.graph, request.tool, scope.holds, request.from_scratch)
        return chain or await context.abort(
            grpc.StatusCode.NOT_FOUND, f"There is no tool {request.tool[:200]!r}."
        )

    def close(self) -> None:
        self._turns.close()

    async def _caller(self, context: Context, subject: str, groups: Sequence[str] = ()) -> Caller:
        if not self._access.snapshot.version:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "This retrieval service has no config yet.")
        if subject or groups:
            return await self._stand_in(subject, groups, context)
        try:
            return await self._authenticator.authenticate(rpc.token_of(context))
        except IssuerUnavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Unauthenticated as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))

    async def _stand_in(self, subject: str, groups: Sequence[str], context: Context) -> Caller:
        given = (rpc.token_of(context) or "").encode(errors="replace")
        if not any(hmac.compare_digest(given, own.encode()) for own in values(self._options.token)):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "as_subject takes the retrieval token.")
        try:
            caller = caller_named(self._access.snapshot, subject)
        except UserError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        return replace(caller, groups=(*caller.groups, *groups))

    def _current(self) -> _Version:
        version, ranker, knowledge = self._version, self._indexer.index.ranker, self._indexer.knowledge
        if (
            version.access is not self._access
            or version.ranker is not ranker
            or version.knowledge is not knowledge
        ):
            version = self._version = _Version(self._access, ranker, knowledge)
        return version

    @staticmethod
    def _scope(version: _Version, caller: Caller, request: SearchRequest) -> tuple[Hashable, Scope]:
        access, backend, toolset = version.access, request.backend, request.toolset
        rights = access.rights(caller)
        # Every name that the config lacks has the same, empty scope. None of them is kept as a key.
        if (backend and backend not in access.snapshot.backends) or (
            toolset and toolset not in access.snapshot.toolsets
        ):
            return None, Scope(version.ranker.corpus, ())
        placement = Placement.of(request.worker) if request.HasField("worker") else None
        key = (rights.key, backend, toolset, placement)
        if (scope := version.scopes.get(key)) is None:
            tools = rights.visible_of(backend) if backend else rights.visible()
            names = {tool.listed for tool in access.toolset(toolset)} if toolset else None
            backends = access.snapshot.backends
            offered = {name for name in backends if not placement or placement.offers(backends[name])}
            listed = [
                t.listed
                for t in tools
                if t.backend in offered and not t.app_only and (names is None or t.listed in names)
            ]
            scope = remember(version.scopes, key, Scope(version.ranker.corpus, listed), MAX_SCOPES)
        return key, scope
