"""`tools/list`, from the stored catalog: no backend is asked, so none can delay it."""

from dataplane.builtins.meta_tools import DEFINITIONS, READ_ONLY_DEFINITION
from dataplane.calls.call import Call
from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.gateway import Gateway
from dataplane.protocol.jsonrpc import Json, encode, read
from dataplane.protocol.results import Shape, fit_definition
from dataplane.routing.user_catalogs import load_personal
from dataplane.routing.view import View

# Several clients read only the first page.
PAGE_TOOLS = 2000
# Bound the finished pages that are kept: enough for 20,000 tools. Past either, all are dropped.
MAX_KEPT_BYTES, MAX_KEPT_PAGES = 32 * 1024 * 1024, 256


async def list_tools(gateway: Gateway, call: Call) -> Json:
    view = call.view
    await load_personal(view)
    cursor = read(call.params.get("cursor"), str | None, "cursor")
    return call.fit(_kept_page(view, cursor, call.client.revision), Shape())


def _kept_page(view: View, cursor: str | None, revision: str) -> bytes:
    pages, key = view.config.pages, (view.key(), cursor, revision)
    page = pages.get(key)
    if page is None:
        page = _page(view, cursor, revision)
        if len(pages) >= MAX_KEPT_PAGES or len(page) + sum(map(len, pages.values())) > MAX_KEPT_BYTES:
            pages.clear()
        pages[key] = page
    return page


def _page(view: View, cursor: str | None, revision: str) -> bytes:
    tools = view.listed()
    start = 0
    if cursor is not None:
        # A cursor names the tool to go on from, so it holds on every worker and across changes elsewhere.
        start = view.memo("places", lambda: {tool.listed: at for at, tool in enumerate(tools)}).get(
            cursor, -1
        )
        if start < 0:
            raise RpcError(INVALID_PARAMS, "The cursor is not valid, or the list has changed: list again")
    parts = []
    if view.searches() and not start:
        parts = [*DEFINITIONS, READ_ONLY_DEFINITION] if view.has_read_only_tools() else [*DEFINITIONS]
    end = start + PAGE_TOOLS - len(parts)
    parts += [fit_definition(tool.named(view.name_of(tool)), revision) for tool in tools[start:end]]
    more = b',"nextCursor":' + encode(tools[end].listed) if end < len(tools) else b""
    return b'{"tools":[%b]%b}' % (b",".join(parts), more)
