"""Reads a server's paged lists."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw, defstruct

from dataplane.errors import METHOD_NOT_FOUND, BackendError, RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import encode, read
from toolway.cooperative import paced, pause

# Protect the worker from a list that never ends. They leave room for 20,000 tools, two to a page.
MAX_PAGES = 10_000
MAX_LIST_BYTES = 128 << 20
# One scan of a larger page takes over a millisecond, so calls get a turn between two.
LARGE_PAGE_BYTES = 1 << 20

_PAGES = {
    kind: defstruct(
        "Page",
        [("items", list[Raw] | None, None), ("cursor", str | None, None)],
        rename={"items": kind, "cursor": "nextCursor"},
    )
    for kind in ("tools", "prompts")
}


async def read_list(request: Callable[[str, Params], Awaitable[Raw]], kind: str) -> list[Raw]:
    """Every item of `tools` or `prompts`. A server without the method has none.

    They stay encoded: 20,000 decoded tools take 100 MB, and freeing them alone would hold up calls.
    """
    items: list[Raw] = []
    cursors: set[str] = set()
    params: Params = {}
    size = 0
    while len(cursors) < MAX_PAGES and size < MAX_LIST_BYTES:
        try:
            result = await request(f"{kind}/list", params)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND and not cursors:
                return []
            raise
        size += len(result)
        if len(result) > LARGE_PAGE_BYTES:
            await pause()
        page = read(result, _PAGES[kind], f"result of {kind}/list")
        if len(result) > LARGE_PAGE_BYTES:
            await pause()
        items += [Raw(encode(read(item, Any, f"list of {kind}"))) async for item in paced(page.items or ())]
        cursor = page.cursor
        if cursor is None:
            return items
        if cursor in cursors:
            # Some servers write an empty cursor on their last page, and take it for the first.
            return list({bytes(item): item for item in items}.values())
        cursors.add(cursor)
        params = {"cursor": cursor}
    raise BackendError(f"The backend's list of {kind} does not end", sent=True)
