"""Answers admins' questions about tools and access. The work runs in threads, where it delays no push."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import msgspec

from controlplane.admin.teams import views
from controlplane.api.paging import page
from controlplane.api.roles import Scope
from controlplane.errors import NotFound
from controlplane.state.repository import Repository
from controlplane.state.version import State
from toolway import policy
from toolway.catalog import Catalog, Outline, Tool
from toolway.cluster.expiries import Expiries
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.snapshot_builder import index_tools, load_in_steps
from toolway.errors import nearest
from toolway.identity import Caller
from toolway.v1 import admin_pb2 as pb

# In a list. GetTool gives all of it.
MAX_DESCRIPTION_CHARACTERS = 300


class _Described(msgspec.Struct):
    description: Any = ""


_described = msgspec.json.Decoder(_Described).decode


class SubjectView(NamedTuple):
    # The config, with the caller's personal tools among the others.
    snapshot: Snapshot
    # None if the question names no subject.
    caller: Caller | None = None
    # The listed names of those personal tools.
    personal: frozenset[str] = frozenset()
    # The backends whose personal tools are all in `snapshot`.
    whole: frozenset[str] = frozenset()


class Inspector:
    def __init__(self, config: Repository) -> None:
        self._config = config
        # The catalogs that were last asked for: their hashes by backend, and what was built from them.
        self._hashes: dict[str, str] = {}
        self._catalogs: Mapping[str, Catalog] = {}
        self._tools: Mapping[str, Tool] = {}
        self._loading = asyncio.Lock()

    async def snapshot(self, state: State) -> Snapshot:
        hashes = {name: state.mount(name).catalog for name in sorted(state.backends)}
        hashes = {name: digest for name, digest in hashes.items() if state.catalogs.get(digest)}
        async with self._loading:
            if hashes != self._hashes:
                catalogs = {}
                for name, digest in hashes.items():
                    is_held = self._hashes.get(name) == digest
                    catalogs[name] = (
                        self._catalogs[name] if is_held else await load_in_steps(state.catalogs[digest])
                    )
                self._hashes, self._catalogs, self._tools = hashes, catalogs, await index_tools(catalogs)
            return state.snapshot(catalogs=self._catalogs, tools=self._tools)

    async def warnings(self, state: State, scope: Scope) -> list[str]:
        snapshot = views.snapshot(await self.snapshot(state), scope, deciding=False)
        found = await asyncio.to_thread(policy.warnings, snapshot, of_keys=scope.is_everything)
        return [*found, *_idle_prerequisites(snapshot), *_idle_rewrite_rules(snapshot)]

    async def effects(self, before: State, after: State, scope: Scope) -> pb.ApplyResponse:
        """The part of a dry run's reply that says whom it would affect."""
        old, new = [await self._in_force(state, scope) for state in (before, after)]
        return pb.ApplyResponse(
            access_changes=await asyncio.to_thread(policy.changes, old, new),
            rule_changes=await asyncio.to_thread(policy.rule_changes, old, new),
        )

    async def latest(self, scope: Scope) -> Snapshot:
        return await self._in_force(await self._config.latest(), scope)

    async def _in_force(self, state: State, scope: Scope) -> Snapshot:
        return views.snapshot(Expiries().in_force(await self.snapshot(state), time.time()), scope)


async def explain(
    snapshot: Snapshot, request: pb.ExplainAccessRequest, scope: Scope
) -> pb.ExplainAccessResponse:
    return views.verdicts(await asyncio.to_thread(policy.explain, snapshot, request), snapshot, scope)


async def list_tools(view: SubjectView, request: pb.ListToolsRequest) -> pb.ListToolsResponse:
    return await asyncio.to_thread(_list_tools, view, request)


async def get_tool(view: SubjectView, name: str) -> pb.ToolInfo:
    snapshot = view.snapshot
    tool = find_tool(snapshot, name)
    if tool is None:
        catalog = snapshot.catalogs.get(backend := name.partition("__")[0])
        if catalog and catalog.per_user and backend not in view.whole:
            raise NotFound(
                f"{name[:100]} is not among the tools that everyone has. {backend} lists further tools to "
                "each user's own account. That user or an owner sees them by naming the user as the subject."
            )
        hint = await asyncio.to_thread(nearest, name[:100], snapshot.tools)
        raise NotFound(f"There is no tool {name[:100]}.{hint}")
    info = _info(view, tool, _description(tool))
    whole = msgspec.structs.replace(tool, definition=tool.detail or tool.definition)
    info.definition = whole.named(tool.listed).decode()
    return info


def find_tool(snapshot: Snapshot, name: str) -> Tool | None:
    backend, _, own = name.partition("__")
    same = (tool for tool in snapshot.catalogs.get(backend, Catalog()).tools if tool.name == own)
    return snapshot.tools.get(name) or next(same, None)


def _idle_prerequisites(snapshot: Snapshot) -> Iterable[str]:
    for edge in snapshot.prerequisites.values():
        for name in (edge.tool, edge.requires):
            backend = name.partition("__")[0]
            is_known = backend in snapshot.catalogs or backend not in snapshot.backends
            if is_known and "*" not in name and not find_tool(snapshot, name):
                yield f"The prerequisite {edge.name} names {name}, which is no tool."


def _idle_rewrite_rules(snapshot: Snapshot) -> Iterable[str]:
    for rule in snapshot.rewrite_rules.values():
        if rule.backend and rule.backend not in snapshot.backends:
            yield f"The rewrite rule {rule.name} names {rule.backend}, which is no backend."


def _list_tools(view: SubjectView, request: pb.ListToolsRequest) -> pb.ListToolsResponse:
    snapshot = view.snapshot
    tools = policy.Access(snapshot).rights(view.caller).visible() if view.caller else snapshot.tools.values()
    tools = [tool for tool in tools if request.backend in ("", tool.backend)]
    personal = {tool.backend for tool in tools if tool.connects and snapshot.catalogs[tool.backend].per_user}
    words = request.filter.casefold().split()
    found = sorted(tool.listed for tool in tools if not words or _matches(tool, words))
    names, token = page(found[request.skip :], request.page_size, request.page_token)
    shown = (snapshot.tools[name] for name in names)
    infos = [_info(view, tool, _description(tool)[:MAX_DESCRIPTION_CHARACTERS]) for tool in shown]
    return pb.ListToolsResponse(
        tools=infos,
        next_page_token=token,
        total_size=len(found),
        personal_backends=sorted(personal - view.whole),
    )


def _matches(tool: Tool, words: list[str]) -> bool:
    names = tool.listed.casefold(), tool.name.casefold()
    if not all(any(fnmatchcase(name, word) for name in names) for word in words if "*" in word):
        return False
    plain = [word for word in words if "*" not in word]
    text = f"{' '.join(names)} {_outline(tool).path} {_description(tool)}".casefold() if plain else ""
    return all(word in text for word in plain)


def _outline(tool: Tool) -> Outline:
    return msgspec.msgpack.decode(tool.outline, type=Outline) if tool.outline else Outline("", "")


def _description(tool: Tool) -> str:
    description = _described(tool.definition).description
    return description if isinstance(description, str) else ""


def _info(view: SubjectView, tool: Tool, description: str) -> pb.ToolInfo:
    outline = _outline(tool)
    return pb.ToolInfo(
        name=tool.listed,
        backend=tool.backend,
        own_name=tool.name,
        source_name=tool.source,
        description=description,
        read_only=tool.read_only,
        destructive=tool.destructive,
        idempotent=tool.idempotent,
        method=outline.method.upper(),
        path=outline.path,
        personal=tool.listed in view.personal,
    )
