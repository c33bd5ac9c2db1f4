"""What the gateway says to open a conversation with an MCP server, and what it makes of the answer."""

import enum
from typing import Any

import msgspec

from dataplane.backends.transport.errors import TurnedAway
from dataplane.errors import HEADER_MISMATCH, METHOD_NOT_FOUND, BackendError, RpcError
from dataplane.protocol.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.profile import GATEWAY_INFO, TASK_RUNNER, TASKS, carried, without_extension
from dataplane.protocol.revisions import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LATEST_LEGACY,
    LEGACY,
    LOG_LEVEL_KEY,
    MODERN,
    SERVER_INFO_KEY,
    VERSION_KEY,
    is_modern,
)
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_PROTOCOL

# Servers hide tools from clients that could not answer their questions, so discovery offers everything.
EVERY_CAPABILITY: dict[str, Any] = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {"listChanged": True},
}
# The oldest servers answer with this draft of 2024-11-05, which the TypeScript SDK still accepts.
_DRAFT_REVISION = "2024-10-07"


class Route(enum.Enum):
    """A way to open a conversation. The value names it in errors."""

    MODERN = "server/discover"
    LEGACY = "initialize"
    SSE = "HTTP+SSE"


# By whether the backend is a command, and whether the caller is modern. The caller's own era is first.
# A child gets little time for its first probe, which old ones never answer, and so a second at the end.
_ORDER = {
    (False, True): (Route.MODERN, Route.LEGACY, Route.SSE),
    (False, False): (Route.LEGACY, Route.MODERN, Route.SSE),
    (True, True): (Route.MODERN, Route.LEGACY, Route.MODERN),
    (True, False): (Route.LEGACY, Route.MODERN),
}


def routes(config: Backend, client: ClientProfile, known: Route | None) -> list[Route]:
    """The routes to try in turn: the one that worked last time, and then all that the config allows."""
    allowed = set(Route)
    if config.transport == "sse":
        allowed = {Route.SSE}
    elif config.transport == "streamable-http":
        allowed -= {Route.SSE}
    if config.revision == MODERN or (client == TASK_RUNNER and config.revision not in LEGACY):
        return [Route.MODERN]
    if config.revision in LEGACY:
        allowed -= {Route.MODERN}
    order = [route for route in _ORDER[bool(config.command), is_modern(client.revision)] if route in allowed]
    return sorted(order, key=lambda route: route is not known)


def _info_of(client: ClientProfile) -> dict[str, Any]:
    return GATEWAY_INFO | client.info if client.info else GATEWAY_INFO


def takes_questions(client: ClientProfile) -> bool:
    return not EVERY_CAPABILITY.keys().isdisjoint(client.capabilities)


def legacy_revisions(client: ClientProfile, pinned: str) -> list[str]:
    """The revisions that `initialize` may ask for, newest first."""
    if pinned in LEGACY:
        return [pinned]
    return [revision for revision in LEGACY if revision <= client.revision] or [LATEST_LEGACY]


def may_take_older(refusal: BaseException) -> bool:
    """A server should answer a revision that it does not know with one of its own, but some refuse it."""
    if isinstance(refusal, TurnedAway):
        return refusal.status in (400, 422) and (not refusal.error or may_take_older(refusal.error))
    if not isinstance(refusal, RpcError) or refusal.code in (METHOD_NOT_FOUND, HEADER_MISMATCH):
        return False
    # A server of the modern era says that it is one.
    return MODERN.encode() not in encode([refusal.message, refusal.data]) and "_meta" not in refusal.message


def initialize_params(client: ClientProfile, revision: str) -> Params:
    return {
        "protocolVersion": revision,
        "capabilities": carried(without_extension(client, TASKS).capabilities),
        "clientInfo": _info_of(client),
    }


def stamped(params: Params, exchange: Exchange, modern: bool, request_id: int) -> Params:
    """The params with the `_meta` keys of this hop. The request's id is also its progress token."""
    meta: dict[str, Any] = {}
    if modern:
        if "task" in params:
            # The extension has no such parameter, since there the server decides.
            params = {key: value for key, value in params.items() if key != "task"}
        meta[VERSION_KEY] = MODERN
        meta[CAPABILITIES_KEY] = carried(exchange.client.capabilities)
        meta[CLIENT_INFO_KEY] = _info_of(exchange.client)
        if exchange.log_level:
            meta[LOG_LEVEL_KEY] = exchange.log_level
    if exchange.wants_progress:
        meta["progressToken"] = request_id
    if "traceparent" in exchange.headers:
        meta |= {
            key: exchange.headers[key] for key in ("traceparent", "tracestate") if key in exchange.headers
        }
    if not meta:
        return params
    if "_meta" in params:
        meta = (read(params["_meta"], dict[str, Any] | None, "_meta") or {}) | meta
    return params | {"_meta": meta}


class Greeting(msgspec.Struct, frozen=True):
    """What a server said of itself."""

    revision: str
    capabilities: dict[str, Any]
    info: dict[str, Any]
    instructions: str


def greeting_of(route: Route, result: msgspec.Raw, pinned: str) -> Greeting:
    """Reads the result of `server/discover` or `initialize`. Only the revision has to be well formed."""
    said = _object(read(result, Any, "greeting"))
    if route is Route.MODERN:
        offered = said.get("supportedVersions")
        revision = MODERN if isinstance(offered, list) and MODERN in offered else ""
    else:
        offered = said.get("protocolVersion")
        revision = offered if offered in (*LEGACY, _DRAFT_REVISION) else ""
    if not revision:
        raise BackendError(
            f"It offers no revision that the gateway speaks this way: {offered!s:.99}",
            sent=False,
            kind=ERROR_KIND_PROTOCOL,
        )
    if pinned in LEGACY and revision != pinned:
        raise BackendError(
            f"It speaks {revision}, but `revision` is set to {pinned}", sent=False, kind=ERROR_KIND_PROTOCOL
        )
    info = said.get("serverInfo") or _object(said.get("_meta")).get(SERVER_INFO_KEY)
    instructions = said.get("instructions")
    text = instructions if isinstance(instructions, str) else ""
    return Greeting(revision, _object(said.get("capabilities")), _object(info), text)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
