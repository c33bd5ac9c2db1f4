"""Resources. Their lists are never stored, so each is asked of the backends that have any."""

import asyncio
import base64
import copy
from typing import Any

from dataplane.call import Call
from dataplane.errors import BACKEND_FAULTS, INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND, RpcError
from dataplane.gateway import Gateway
from dataplane.methods.admission import admit, aim
from dataplane.methods.links import link_for, session_of
from dataplane.methods.relay import relay
from dataplane.mount import Mount
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import Json, encode, read
from dataplane.protocol.results import rename_field

# A merged list waits this long for a backend, and then names it as missing in its `_meta`.
MERGE_SECONDS = 3
UNAVAILABLE_KEY = "dev.toolway/unavailable"
# By method: the field of the result that holds the list, and the field of each item that holds its URI.
_LISTS = {
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


def _not_found(uri: str) -> RpcError:
    return RpcError(RESOURCE_NOT_FOUND, "Resource not found", {"uri": uri})


def find_resource(call: Call, uri: str) -> tuple[Mount, str]:
    """A resource that the caller may read, as its backend and its own URI there."""
    found = call.view.resource(uri)
    if found is None:
        call.name, call.outcome = uri, "unknown"
        raise _not_found(uri)
    mount, own = found
    call.name = f"resource:{mount.name}__{own}"
    admit(call, mount, lambda rights: rights.decide_resource(mount.name, own))
    return found


async def read_resource(gateway: Gateway, call: Call) -> Json:
    asked = text_param(call.params, "uri")
    mount, uri = find_resource(call, asked)
    link = await link_for(gateway, call, mount.upstream)
    try:
        return await relay(call, mount, link, call.params | {"uri": uri})
    except RpcError as error:
        # In the gateway's words, so that a missing resource cannot be told from a hidden one.
        if error.code in (RESOURCE_NOT_FOUND, INVALID_PARAMS) and "requestState" not in call.params:
            raise _not_found(asked) from None
        raise


async def list_resources(gateway: Gateway, call: Call) -> Json:
    """Lists resources or templates. The cursor holds that of each backend which has more."""
    field, _ = _LISTS[call.method]
    mounts = call.view.offering("resources")
    cursors = _cursors(call)
    if cursors is not None:
        mounts = [mount for mount in mounts if mount.name in cursors]
    if len(mounts) > 1:
        # Settled first, since the request must not move to another worker once a backend has it.
        await session_of(gateway, call)
    merged = call.view.mount is None
    pages = await asyncio.gather(
        *(_page(gateway, call, m, (cursors or {}).get(m.name), merged) for m in mounts)
    )
    result: dict[str, Any] = (pages[0] or {}).copy() if pages and not merged else {}
    result[field] = [item for page in pages if page for item in page[field]]
    named = list(zip((mount.name for mount in mounts), pages, strict=True))
    result.pop("nextCursor", None)
    if more := {
        name: page["nextCursor"] for name, page in named if page and page.get("nextCursor") is not None
    }:
        result["nextCursor"] = base64.urlsafe_b64encode(encode(more)).decode()
    if missing := [name for name, page in named if page is None]:
        result["_meta"] = {UNAVAILABLE_KEY: missing}
    return call.fit(encode(result))


def _cursors(call: Call) -> dict[str, str] | None:
    cursor = read(call.params.get("cursor"), str | None, "cursor")
    try:
        return None if cursor is None else read(base64.urlsafe_b64decode(cursor), dict[str, str], "cursor")
    except ValueError:
        raise RpcError(INVALID_PARAMS, "The cursor is not valid") from None


async def _page(
    gateway: Gateway, call: Call, mount: Mount, cursor: str | None, merged: bool
) -> dict[str, Any] | None:
    """One backend's page, filtered and renamed. In a merged list, None if the backend fails."""
    field, key = _LISTS[call.method]
    params = {name: value for name, value in call.params.items() if name != "cursor"}
    try:
        async with asyncio.timeout(MERGE_SECONDS if merged else None):
            link = await link_for(gateway, call, mount.upstream)
            # Each backend gets its own choice of the caller's headers.
            part = copy.copy(call)
            aim(part, mount)
            result = await relay(part, mount, link, params if cursor is None else params | {"cursor": cursor})
        page: dict[str, Any] = read(result, dict[str, Any], "result from the backend")
        items = read(page.get(field, []), list[dict[str, Any]], "result from the backend")
    except (*BACKEND_FAULTS, TimeoutError) as fault:
        if isinstance(fault, RpcError) and fault.code == METHOD_NOT_FOUND:
            return {field: []}
        if merged:
            return None
        raise
    sees = call.view.rights.sees_resource
    page[field] = [item for item in items if isinstance(item.get(key), str) and sees(mount.name, item[key])]
    for item in page[field]:
        rename_field(item, key, call.view.renamer(mount))
    return page
