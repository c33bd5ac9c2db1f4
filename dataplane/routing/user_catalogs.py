"""Loads the catalogs of backends that list tools only to a user, under that user's own credential."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from dataplane.backends.mount import Mount, UserCatalog
from dataplane.background import spawn
from dataplane.credentials import NeedsConnection
from dataplane.errors import BACKEND_FAULTS
from dataplane.protocol.jsonrpc import encode, read
from dataplane.routing.own_catalogs import own_catalog
from dataplane.routing.session_catalogs import load_session_catalogs
from dataplane.routing.view import View
from toolway.caching import remember
from toolway.catalog import Catalog, Listing, Tool
from toolway.catalog.names import assign_names

log = logging.getLogger(__name__)

FRESH_SECONDS = 300
# A user who connects through another worker gets their tools on this one after this long.
RETRY_SECONDS = 1
# A slow backend delays a request by this much at most. Its catalog goes on loading.
WAIT_SECONDS = 3
# Bounds the catalogs held for one backend. One that was dropped is loaded again.
MAX_USERS = 2000


async def load_user_catalogs(view: View) -> None:
    """Bring the caller's own catalogs up to date. One that has tools is used while it is refreshed."""
    subject, waits = view.caller.subject, []
    for mount in view.config.per_user:
        if subject == "anonymous" or view.mount not in (None, mount) or not view.rights.reaches(mount.name):
            continue
        own = mount.user_catalogs.get(subject) or remember(
            mount.user_catalogs, subject, UserCatalog(Catalog(), 0), MAX_USERS
        )
        if own.expires < time.monotonic() and own.loading is None:
            own.loading = spawn(_load(mount, view, own))
        if own.loading and not own.catalog.tools:
            waits.append(own.loading)
    if waits:
        await asyncio.wait(waits, timeout=WAIT_SECONDS)
    if view.handles:
        await load_session_catalogs(view)


async def find_tool(view: View, name: str) -> Tool | None:
    """For a name that `View.tool` does not know: it may be in a catalog of the caller's own."""
    await load_user_catalogs(view)
    return view.tool(name)


def connect_hint(view: View, name: str) -> str:
    """For an unknown tool of a backend that lists nothing until the user has connected, or reconnected."""
    mount = view.mount or view.config.mounts.get(name.partition("__")[0])
    own = mount.user_catalogs.get(view.caller.subject) if mount and view.rights.reaches(mount.name) else None
    return f" {own.invitation}" if own and own.invitation else ""


def retry_user_catalog(
    mount: Mount, subject: str, views: Iterable[View], on_loaded: Callable[[], None]
) -> None:
    """The user has a new credential. If they had no tools, those are loaded now for one who has a view."""
    own = mount.user_catalogs.get(subject)
    if own is None or own.catalog.tools:
        return
    own = mount.user_catalogs[subject] = UserCatalog(Catalog(), 0)
    if view := next((view for view in views if view.caller.subject == subject), None):
        own.loading = spawn(_load(mount, view, own))
        own.loading.add_done_callback(lambda _: on_loaded())


async def _load(mount: Mount, view: View, old: UserCatalog) -> None:
    caller = view.caller
    try:
        listing = read(encode(await mount.upstream.mcp.discover(caller)), Listing)
        catalog = own_catalog(mount.config, listing, view.config.snapshot)
        catalog.tools = [tool for tool in catalog.tools if tool.name not in mount.tools]
        assign_names(catalog.tools, {tool.listed: tool.source for tool in mount.tools.values()})
        if mount.user_catalogs.get(caller.subject) is old:
            mount.user_catalogs[caller.subject] = UserCatalog(catalog, time.monotonic() + FRESH_SECONDS)
    except NeedsConnection as invitation:
        old.invitation = str(invitation)
    except BACKEND_FAULTS as fault:
        old.invitation = ""
        log.debug("%s lists nothing to %s: %s", mount.name, caller.subject, fault)
    finally:
        old.expires, old.loading = time.monotonic() + RETRY_SECONDS, None
