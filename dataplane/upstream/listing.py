"""Reads a server's paged lists."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw

from dataplane.errors import METHOD_NOT_FOUND, BackendError, RpcError
from dataplane.exchange import Params
from dataplane.protocol.jsonrpc import read

# Protect the worker from a list that never ends. They leave room for 20,000 tools, two to a page.
MAX_PAGES = 10_000
MAX_LIST_BYTES = 128 << 20


async def read_list(request: Callable[[str, Params], Awaitable[Raw]], kind: str) -> list[Any]:
    """Every item of `tools` or `prompts`, as the server gave it. A server without the method has none."""
    items: list[Any] = []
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
        page = read(result, dict[str, Raw], f"result of {kind}/list")
        items += read(page.get(kind), list[Any] | None, f"list of {kind}") or ()
        cursor = read(page.get("nextCursor"), str | None, "cursor")
        if cursor is None:
            return items
        if cursor in cursors:
            # Some servers write an empty cursor on their last page, and take it for the first.
            return list({repr(item): item for item in items}.values())
        cursors.add(cursor)
        params = {"cursor": cursor}
    raise BackendError(f"The backend's list of {kind} does not end", sent=True)
