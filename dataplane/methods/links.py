"""Decides which backend session serves a request, and so who shares a backend's state."""

from dataplane.call import Call
from dataplane.exchange import ClientProfile
from dataplane.gateway import Gateway
from dataplane.mount import Upstream
from dataplane.protocol.revisions import LATEST_LEGACY
from dataplane.sessions.link import Link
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


async def link_for(gateway: Gateway, call: Call, upstream: Upstream) -> Link:
    """For one request. Its user ends it unless it is `lasting`."""
    if call.session and not call.modern and upstream.isolation == "caller":
        return call.session.link(upstream)
    if not await upstream.mcp.stateful(call.client, call.caller):
        return upstream.pooled_link(call.caller, call.client)
    session = await session_of(gateway, call) if upstream.isolation == "caller" else None
    return own_link(call.caller, call.client, upstream, session)


def own_link(caller: Caller, client: ClientProfile, upstream: Upstream, session: Session | None) -> Link:
    """A link that carries no other caller's events, unless the config says that they share."""
    if upstream.isolation == "shared":
        return upstream.pooled_link(caller, _EVERYONE)
    if session and upstream.isolation == "caller":
        return session.link(upstream)
    return upstream.passing_link(caller, client)
