"""`tools/call` and `tools/list`. The list comes from the stored catalog, so no backend can delay it."""

from operator import attrgetter

from dataplane.builtins.base import Builtins
from dataplane.calls.call import Call
from dataplane.calls.failures import record_missing_tool
from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.pipeline.invocation import Invocation
from dataplane.pipeline.isolation import Isolation
from dataplane.pipeline.mcp_tool import offers_extension
from dataplane.pipeline.runner import Pipeline
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.notes import with_notes
from dataplane.protocol.profile import APPS, declares
from dataplane.protocol.results import Result, Shape, fit_definition
from dataplane.protocol.revisions import LATEST_LEGACY
from dataplane.protocol.tasks import listed_as_task
from dataplane.routing import apps
from dataplane.routing.user_catalogs import connect_hint, find_tool, load_user_catalogs
from dataplane.routing.view import View
from toolway.catalog import Tool

# Several clients read only the first page.
PAGE_TOOLS = 2000
# Bound the finished pages that are kept: enough for 20,000 tools. Past either, all are dropped.
MAX_KEPT_BYTES, MAX_KEPT_PAGES = 32 * 1024 * 1024, 256


class Tools:
    def __init__(self, pipeline: Pipeline, builtins: Builtins, isolation: Isolation) -> None:
        self._pipeline, self._builtins, self._isolation = pipeline, builtins, isolation

    async def call_tool(self, call: Call) -> Result:
        """A tool that the caller may not see is refused here, before any step, as one that does not exist."""
        view, record = call.view, call.record
        name = record.name = text_param(call.params, "name")
        tool, built_in = view.tool(name), None
        if tool is None and (built_in := self._builtins.find(view, name)):
            tool = built_in.tool
            # Moving every search to one worker would cost more than it could find there.
            self._isolation.show_additions(call)
        elif tool is None:
            await self._isolation.find_additions(call)
            tool = await find_tool(view, name) or apps.app_tool(view, name)
        if tool is None:
            record_missing_tool(record, view, apps.audited_name(view, name))
            hint = connect_hint(view, name)
            raise RpcError(INVALID_PARAMS, f"Unknown tool: {name}{hint and '.'}{hint}")
        invocation = Invocation(call, record, tool, call.params.get("arguments"), direct=True)
        await self._pipeline.run(invocation, built_in)
        is_unchecked = invocation.result.notes and not built_in and view.may_break_output_schema(tool)
        return with_notes(invocation.result, b"{}" if is_unchecked else tool.definition)

    async def list_tools(self, call: Call) -> Result:
        view, revision, hosts_apps = call.view, call.client.revision, declares(call.client, APPS)
        await self._isolation.find_additions(call)
        await load_user_catalogs(view)
        cursor = read(call.params.get("cursor"), str | None, "cursor")
        pages, key = view.config.pages, (view.key(), cursor, revision, hosts_apps)
        page = pages.get(key)
        if page is None:
            page = self._page(view, cursor, revision, hosts_apps)
            if len(pages) >= MAX_KEPT_PAGES or len(page) + sum(map(len, pages.values())) > MAX_KEPT_BYTES:
                pages.clear()
            pages[key] = page
        # The page's shape is known, which spares it a scan.
        return Result(page, Shape())

    def _page(self, view: View, cursor: str | None, revision: str, hosts_apps: bool) -> bytes:
        tools = [*view.listed(), *self._for_apps(view)] if hosts_apps else view.listed()
        start = 0
        if cursor is not None:
            # A cursor names the tool to go on from, so it holds on every worker and across changes elsewhere.
            places = view.memo(
                f"places {hosts_apps}", lambda: {tool.listed: at for at, tool in enumerate(tools)}
            )
            if (start := places.get(cursor, -1)) < 0:
                raise RpcError(INVALID_PARAMS, "The cursor is not valid, or the list has changed: list again")
        parts = [] if start else [*self._builtins.definitions(view)]
        end = start + PAGE_TOOLS - len(parts)
        parts += [_definition(view, tool, revision) for tool in tools[start:end]]
        more = b',"nextCursor":' + encode(tools[end].listed) if end < len(tools) else b""
        return b'{"tools":[%b]%b}' % (b",".join(parts), more)

    def _for_apps(self, view: View) -> list[Tool]:
        listed = apps.listed_for_apps(view)
        return [tool for tool in listed if not self._builtins.find(view, view.name_of(tool))]

    def fingerprints(self, view: View) -> tuple[int, ...]:
        """Of the tools, the prompts and the backends with resources, to tell a client what has changed."""

        def work_out() -> tuple[int, ...]:
            listed, parts = (
                [*view.listed(), *self._for_apps(view)],
                ("name" if view.mount else "listed", "definition"),
            )
            tools = tuple(tuple(map(attrgetter(part), listed)) for part in parts)
            resources = tuple(mount.name for mount in view.offering("resources"))
            return (
                hash((tools, self._builtins.definitions(view), view.guards.rules)),
                hash(repr(view.prompts())),
                hash(resources),
            )

        return view.memo("fingerprints", work_out)


def _definition(view: View, tool: Tool, revision: str) -> bytes:
    definition = fit_definition(tool.named(view.name_of(tool)), revision, view.may_break_output_schema(tool))
    if tool.view:
        definition = apps.with_view(definition, view, tool)
    if revision == LATEST_LEGACY and not tool.connects and offers_extension(view.config.mounts[tool.backend]):
        definition = listed_as_task(definition)
    return definition
