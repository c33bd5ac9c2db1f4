"""Decides which backend session serves a request, and so who shares a backend's state."""

import contextlib

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount, Upstream
from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.errors import Overloaded
from dataplane.http.asgi import HttpError
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.revisions import MODERN
from dataplane.routing.apps import told_to
from dataplane.sessions.directory import Directory
from dataplane.sessions.session import Session
from toolway.identity import ANONYMOUS, Caller


class Isolation:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    async def session_of(self, call: Call) -> Session | None:
        """May raise `Elsewhere`. Anonymous modern callers are strangers to each other, and have none."""
        if call.session is None and call.view.caller is not ANONYMOUS:
            call.session = await self._directory.implicit(call.view.caller, call.client, call.request)
            call.session.calls[id(call)], call.view.handles = call, call.session.handles
        return call.session

    async def settle(self, call: Call) -> None:
        """May raise `Elsewhere`. After this no backend that the caller reaches makes the request move."""
        view = call.view

        def has_sessions() -> bool:
            mounts = (mount for mount in view.config.mounts.values() if not mount.rest)
            return any(m.upstream.isolation == "caller" and view.rights.reaches(m.name) for m in mounts)

        if view.memo("has sessions", has_sessions):
            await self.session_of(call)

    def show_additions(self, call: Call) -> None:
        """Let a modern caller see the tools that their backend sessions on this worker have added."""
        if self._may_have_additions(call):
            session_id = self._directory.implicit_id(call.view.caller, call.client)
            if session := self._directory.table.sessions.get(session_id):
                call.view.handles = session.handles

    async def find_additions(self, call: Call) -> None:
        """The same for sessions on any worker, so it may raise `Elsewhere`."""
        if self._may_have_additions(call):
            # A session that cannot be reached must not cost the caller the stored tools.
            with contextlib.suppress(HttpError, Overloaded):
                await self.session_of(call)

    def _may_have_additions(self, call: Call) -> bool:
        view = call.view
        if call.session or view.caller is ANONYMOUS:
            return False

        def changing() -> list[Mount]:
            mounts = [view.mount] if view.mount else view.config.mounts.values()
            offering = (m for m in mounts if m.takes_additions and m.offers("tools", "listChanged"))
            return [mount for mount in offering if view.rights.reaches(mount.name)]

        return any(m.upstream.mcp.known_stateful(call.client) for m in view.memo("changing lists", changing))

    async def handle_for(self, call: Call, upstream: Upstream) -> SessionHandle:
        """The handle for one request, which must `release` it afterwards."""
        caller, client = call.view.caller, call.client
        if "extensions" in client.capabilities:
            client = told_to(upstream.name, call.view, client)
        if call.session and not call.modern and upstream.isolation == "caller":
            return call.session.handle(upstream, client)
        if not await upstream.mcp.stateful(client, caller):
            return upstream.pooled_handle(caller, client)
        session = await self.session_of(call) if upstream.isolation == "caller" else None
        return own_handle(caller, client, upstream, session)

    async def modern_handle(self, call: Call, mount: Mount) -> SessionHandle | None:
        """A handle in the modern era, whatever the caller's, if the backend keeps no state in that era."""
        caller, upstream, client = call.view.caller, mount.upstream, ClientProfile(MODERN)
        return None if await upstream.mcp.stateful(client, caller) else upstream.pooled_handle(caller, client)


def own_handle(
    caller: Caller, client: ClientProfile, upstream: Upstream, session: Session | None
) -> SessionHandle:
    """A handle that carries no other caller's events, unless the config says that they share."""
    if upstream.isolation == "shared":
        return upstream.shared_handle(caller)
    if session and upstream.isolation == "caller":
        return session.handle(upstream, client)
    return upstream.passing_handle(caller, client)


def release(handle: SessionHandle) -> None:
    """End a handle that was made for one request. A lasting one stays open."""
    if not handle.lasting:
        spawn(handle.end())
