"""What the gateway says of itself, and the settings of a legacy session."""

from typing import Any

from dataplane.calls.call import Call
from dataplane.protocol import revisions
from dataplane.protocol.envelope import log_level_of
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.profile import GATEWAY_INFO
from dataplane.protocol.results import EMPTY, Result
from dataplane.routing.view import View

# The same everywhere and always, since a backend can be added while a session lasts.
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}
# Instructions go into the model's context, so a long list of backends is cut.
MAX_NAMED_BACKENDS = 30


def introduction(view: View) -> dict[str, Any]:
    instructions = view.memo("instructions", lambda: _instructions(view))
    return {"capabilities": CAPABILITIES} | ({"instructions": instructions} if instructions else {})


def _instructions(view: View) -> str:
    if view.mount:
        catalog = view.mount.catalog
        return view.guards.shown_text(view.mount.name, catalog.description) if catalog else ""
    if not view.searches():
        return ""
    names = list(dict.fromkeys(tool.backend for tool in view.tools()))
    more = f" and {len(names) - MAX_NAMED_BACKENDS} more" if len(names) > MAX_NAMED_BACKENDS else ""
    return (
        f"Tools of {', '.join(names[:MAX_NAMED_BACKENDS]) or 'several backends'}{more} are available but "
        "not listed. Find them with search_tools, then use call_tool."
    )


def initialize_result(view: View, revision: str) -> bytes:
    return encode({"protocolVersion": revision, "serverInfo": GATEWAY_INFO} | introduction(view))


async def discover(call: Call) -> Result:
    return Result(encode({"supportedVersions": revisions.SUPPORTED} | introduction(call.view)))


async def ping(call: Call) -> Result:
    return EMPTY


async def set_log_level(call: Call) -> Result:
    assert call.session
    level = log_level_of(call.params.get("level"))
    if level != call.session.state.log_level:
        call.session.state.log_level = level
        await call.session.save()
    return EMPTY
