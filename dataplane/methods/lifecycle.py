"""What the gateway says of itself, and the settings of a legacy session."""

from typing import Any

from dataplane.calls.call import Call
from dataplane.protocol import revisions
from dataplane.protocol.envelope import log_level_of
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.profile import APP_SETTINGS, APPS, GATEWAY_INFO, TASKS
from dataplane.protocol.results import EMPTY, Result
from dataplane.routing.view import View

# The same everywhere and always, since a backend can be added while a session lasts.
CAPABILITIES: dict[str, Any] = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}
# There is no `tasks/list`, since no worker keeps a record of tasks.
LEGACY_TASKS: dict[str, Any] = {"cancel": {}, "requests": {"tools": {"call": {}}}}
# Instructions go into the model's context, so a long list of backends is cut.
MAX_NAMED_BACKENDS = 30


def introduction(view: View, revision: str) -> dict[str, Any]:
    instructions = view.memo("instructions", lambda: _instructions(view))
    said: dict[str, Any] = {"capabilities": _capabilities(view, revision)}
    return said | {"instructions": instructions} if instructions else said


def _capabilities(view: View, revision: str) -> dict[str, Any]:
    # A toolset has no resources, and so no views.
    extensions: dict[str, Any] = {} if view.endpoint.name and not view.mount else {APPS: APP_SETTINGS}
    if revisions.is_modern(revision):
        extensions[TASKS] = {}
    tasks = {"tasks": LEGACY_TASKS} if revision == revisions.LATEST_LEGACY else {}
    return CAPABILITIES | tasks | {"extensions": extensions}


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
    return encode({"protocolVersion": revision, "serverInfo": GATEWAY_INFO} | introduction(view, revision))


async def discover(call: Call) -> Result:
    return Result(
        encode({"supportedVersions": revisions.SUPPORTED} | introduction(call.view, revisions.MODERN))
    )


async def ping(call: Call) -> Result:
    return EMPTY


async def set_log_level(call: Call) -> Result:
    assert call.session
    level = log_level_of(call.params.get("level"))
    if level != call.session.state.log_level:
        call.session.state.log_level = level
        await call.session.save()
    return EMPTY
