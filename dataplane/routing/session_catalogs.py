"""Loads the tools and prompts that a server has added for one session alone.

The stored catalog comes from a session of the gateway's own, so it lacks what a caller unlocks in theirs.
When a caller's open session may list more, it is asked, and what the stored catalog lacks is kept for that
session. A backend whose changes wait for review gets no such additions, since nobody has reviewed them.
"""

import asyncio
import logging
from typing import Any

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount, SessionCatalog
from dataplane.background import spawn
from dataplane.errors import BACKEND_FAULTS
from dataplane.protocol.jsonrpc import read
from dataplane.routing.own_catalogs import own_catalog
from dataplane.routing.view import View
from toolway.catalog import Catalog, Listing
from toolway.catalog.names import assign_names
from toolway.cooperative import paced

log = logging.getLogger(__name__)

# A busy session delays a list by this much at most. Its additions go on loading.
WAIT_SECONDS = 1
# Bounds what one session can make the worker hold and check, of its tools and again of its prompts.
MAX_ADDED_BYTES = 1 << 20


async def load_session_catalogs(view: View) -> None:
    waits = []
    for name, handle in view.handles.items():
        mount = view.config.mounts.get(name)
        if not (mount and mount.takes_additions and handle.mcp is mount.upstream.mcp):
            continue
        changes = handle.session.list_changes(may_be_unheard=mount.offers("tools", "listChanged"))
        if not changes or not view.rights.reaches(name):
            continue
        own = mount.session_catalogs.setdefault(handle, SessionCatalog(Catalog(), 0))
        if own.changes != changes and own.loading is None:
            own.changes, own.loading = changes, spawn(_load(mount, handle, own, view))
        if own.loading:
            waits.append(own.loading)
    if waits:
        await asyncio.wait(waits, timeout=WAIT_SECONDS)


async def _load(mount: Mount, handle: SessionHandle, old: SessionCatalog, view: View) -> None:
    user = mount.user_catalogs.get(view.caller.subject)
    known = user.catalog if user else mount.catalog or Catalog()
    try:
        tools = await _added(handle, "tools", {tool.source for tool in known.tools})
        names = {prompt["name"] for prompt in known.prompts}
        prompts = await _added(handle, "prompts", names) if mount.offers("prompts") else []
        catalog = own_catalog(mount.config, Listing(tools=tools, prompts=prompts), view.config.snapshot)
        taken = {tool.name for tool in known.tools} | mount.tools.keys()
        catalog.tools = [tool for tool in catalog.tools if tool.name not in taken]
        assign_names(
            catalog.tools, {tool.listed: tool.source for tool in (*mount.tools.values(), *known.tools)}
        )
        if (catalog.tools, catalog.prompts) != (old.catalog.tools, old.catalog.prompts):
            mount.session_catalogs[handle] = SessionCatalog(catalog, old.changes)
    except BACKEND_FAULTS as fault:
        log.debug("%s does not list a session's own tools: %s", mount.name, fault)
    finally:
        old.loading = None


async def _added(handle: SessionHandle, kind: str, known: set[str]) -> list[Any]:
    added, room = [], MAX_ADDED_BYTES
    async for item in paced(await handle.session.read_list(kind)):
        entry = read(item, Any)
        if (
            isinstance(entry, dict)
            and str(entry.get("name")) not in known
            and (room := room - len(item)) >= 0
        ):
            added.append(entry)
    return added
