"""Decides which backend session serves a request, and so who shares a backend's state."""

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Upstream
from dataplane.calls.call import Call
from dataplane.gateway import Gateway
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.revisions import LATEST_LEGACY
from dataplane.sessions.session import Session
from toolway.identity import ANONYMOUS, Caller

# A shared session offers no capability: a question on it could reach the wrong caller.
_EVERYONE = ClientProfile(LATEST_LEGACY)


async def session_of(gateway: Gateway, call: Call) -> Session | None:
    """May raise `Elsewhere`. Anonymous modern callers are strangers to each other, and have none."""
    if call.session is None and call.caller is not ANONYMOUS:
        call.session = await gateway.directory.implicit(call.caller, call.client, call.request)
        call.session.calls[id(call)] = call
    return call.session


async def handle_for(gateway: Gateway, call: Call, upstream: Upstream) -> SessionHandle:
    """For one request. Its user ends it unless it is `lasting`."""
    if call.session and not call.modern and upstream.isolation == "caller":
        return call.session.handle(upstream)
    if not await upstream.mcp.stateful(call.client, call.caller):
        return upstream.pooled_handle(call.caller, call.client)
    session = await session_of(gateway, call) if upstream.isolation == "caller" else None
    return own_handle(call.caller, call.client, upstream, session)


def own_handle(
    caller: Caller, client: ClientProfile, upstream: Upstream, session: Session | None
) -> SessionHandle:
    """A handle that carries no other caller's events, unless the config says that they share."""
    if upstream.isolation == "shared":
        return upstream.pooled_handle(caller, _EVERYONE)
    if session and upstream.isolation == "caller":
        return session.handle(upstream)
    return upstream.passing_handle(caller, client)
