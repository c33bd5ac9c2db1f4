"""Reads a server's paged lists."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from msgspec import DecodeError, Raw, defstruct
from msgspec.json import Decoder

from dataplane.backends.mcp.connections.negotiation import Greeting
from dataplane.backends.transport.errors import TurnedAway
from dataplane.errors import METHOD_NOT_FOUND, BackendError, RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import encode, read
from toolway.catalog import Catalog, Listing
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
_decode_item = Decoder(
    float_hook=lambda text: number if math.isfinite(number := float(text)) else None
).decode

Request = Callable[[str, Params], Awaitable[Raw]]
# Makes the time limit for a part of a listing that may be given up.
Patience = Callable[[], AbstractAsyncContextManager[object]]


async def read_list(request: Request, kind: str) -> list[Raw]:
    """Every item of `tools` or `prompts`. A server without the method has none.

    They stay encoded: 20,000 decoded tools take 100 MB, and freeing them alone would hold up calls.
    """
    items: list[Raw] = []
    await _read_pages(request, kind, items)
    return items


async def read_listing(
    request: Request, greeting: Greeting, known: Catalog | None, patience: Patience
) -> Listing:
    """All that a server lists. A part that fails is named in `faults`, and costs nothing that was `known`."""
    listing = Listing(
        server_info=greeting.info, instructions=greeting.instructions, capabilities=greeting.capabilities
    )
    try:
        await _read_pages(request, "tools", listing.tools)
    except (RpcError, BackendError) as fault:
        # Some servers have tools without saying so, and others refuse the method in a way of their own.
        offers_none = "tools" not in greeting.capabilities and isinstance(fault, RpcError | TurnedAway)
        if listing.tools and len(listing.tools) >= len(known.tools if known else ()):
            listing.faults.append(f"the tools after the first {len(listing.tools)}: {fault}")
        elif not offers_none:
            raise
    if "prompts" in greeting.capabilities:
        try:
            async with patience():
                listing.prompts = await read_list(request, "prompts")
        except (RpcError, BackendError, TimeoutError) as fault:
            listing.prompts = list(known.prompts if known else ())
            listing.faults.append(f"the list of prompts: {str(fault) or 'The backend did not answer'}")
    return listing


async def _read_pages(request: Request, kind: str, items: list[Raw]) -> None:
    cursors: set[str] = set()
    params: Params = {}
    size = 0
    while len(cursors) < MAX_PAGES and size < MAX_LIST_BYTES:
        try:
            result = await request(f"{kind}/list", params)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND and not cursors:
                return
            raise
        size += len(result)
        if len(result) > LARGE_PAGE_BYTES:
            await pause()
        page = read(result, _PAGES[kind], f"result of {kind}/list")
        if len(result) > LARGE_PAGE_BYTES:
            await pause()
        items += [_canonical(item) async for item in paced(page.items or ())]
        cursor = page.cursor
        if cursor is None:
            return
        if cursor in cursors:
            # Some servers write an empty cursor on their last page, and take it for the first.
            items[:] = {bytes(item): item for item in items}.values()
            return
        cursors.add(cursor)
        params = {"cursor": cursor}
    items.clear()
    raise BackendError(f"The backend's list of {kind} does not end", sent=True)


def _canonical(item: Raw) -> Raw:
    """A number beyond any float, such as 1e999, becomes null, and so does an item that cannot be decoded."""
    try:
        return Raw(encode(_decode_item(item)))
    except (DecodeError, RecursionError):
        return Raw(b"null")
