"""MCP Apps: where a tool's view can appear, and how the app in that view reaches its server's tools.

A host shows a view when it calls a listed tool whose definition names one. So a view cannot appear for a call
through `call_tool` or a script, at an endpoint without resources, or for a caller who may not read the view.
The app then calls tools by the names that its server gave them, since it knows nothing of the gateway.
"""

from collections import defaultdict
from typing import Any

import msgspec

from dataplane.backends.mount import Mount
from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.profile import APPS, declares, without_extension
from dataplane.routing.view import View
from toolway.catalog import Tool


def can_show(view: View, tool: Tool) -> bool:
    """Whether the tool has a view that the caller can read at this endpoint."""
    if not tool.view or (view.endpoint.name and not view.mount):
        return False
    mount = view.config.mounts[tool.backend]
    return mount.offers("resources") and view.rights.sees_resource(tool.backend, tool.view)


def _showing_backends(view: View) -> frozenset[str]:
    """The backends of which a view can appear here."""
    return view.memo(
        "showing backends", lambda: frozenset(tool.backend for tool in view.listed() if can_show(view, tool))
    )


def told_to(backend: str, view: View, client: ClientProfile) -> ClientProfile:
    """The client as a backend gets to know it: a host of apps only if one of its views can appear."""
    if not declares(client, APPS) or backend in _showing_backends(view):
        return client
    # A backend's own endpoint is a plain proxy, unless a policy keeps its views from the caller.
    if view.mount and not view.memo("has views", lambda: any(tool.view for tool in view.tools())):
        return client
    return without_extension(client, APPS)


def app_tool(view: View, name: str) -> Tool | None:
    """The tool that an app means by a name which the model does not have."""
    if tool := view.tool(name, or_app_only=True):
        return tool
    meant = _by_own_name(view).get(name, [])
    seen = [tool for tool in meant if view.rights.sees(tool)]
    if len(seen) > 1:
        backends = " and ".join(tool.backend for tool in seen)
        advice = f"Connect the client to /mcp/{seen[0].backend} and its like to use their apps"
        raise RpcError(INVALID_PARAMS, f"The apps of {backends} each have a tool named {name}. {advice}")
    return seen[0] if seen and _is_unique(view, name) and not seen[0].model_only else None


def _is_unique(view: View, name: str) -> bool:
    """The app whose own tool is hidden or unmounted must not reach another backend's tool of that name."""

    def unmounted() -> set[str]:
        backends = _showing_backends(view)
        stored = (view.config.mounts[backend].catalog for backend in backends)
        own = (each.catalog for each in view.personal())
        catalogs = [*stored, *(each for each in own if each.tools and each.tools[0].backend in backends)]
        return {source for catalog in catalogs if catalog for source in catalog.unmounted}

    return len(_by_own_name(view)[name]) == 1 and name not in view.memo("unmounted", unmounted)


def audited_name(view: View, name: str) -> str:
    """The endpoint's name for a tool that an app asked for by its own, if that tool is hidden."""
    hidden = (tool for tool in _by_own_name(view).get(name, ()) if not view.rights.sees(tool))
    return next(map(view.name_of, hidden), name)


def app_resource(view: View, uri: str) -> tuple[Mount, str] | None:
    """The resource that an app means by its server's own URI, while only one backend here has apps."""
    backends = _showing_backends(view)
    if len(backends) != 1 or view.hiding_resource(uri):
        return None
    rename = view.renamer(view.config.mounts[min(backends)])
    return view.resource(rename(uri)) if rename else None


def _by_own_name(view: View) -> dict[str, list[Tool]]:
    def work_out() -> dict[str, list[Tool]]:
        found = defaultdict(list)
        for backend in sorted(_showing_backends(view)):
            own = (tool for each in view.personal() for tool in each.catalog.tools if tool.backend == backend)
            for tool in (*view.config.mounts[backend].tools.values(), *own):
                found[tool.source].append(tool)
        return dict(found)

    return view.memo("own names", work_out)


def listed_for_apps(view: View) -> list[Tool]:
    """What a host of apps gets beside the model's tools. Hosts refuse an app's call of an unlisted name."""
    by_name = _by_own_name(view)
    tools = view.guards.all_shown(
        [tool for same in by_name.values() for tool in same if view.rights.sees(tool)]
    )
    listed = [tool for tool in tools if tool.app_only and not tool.model_only]
    for tool in tools:
        is_free = view.tool(tool.source, or_app_only=True) is None
        # A backend may have thousands of other tools, which a list of search tools is there to leave out.
        is_wanted = tool.view or tool.app_only or not view.searches()
        if is_free and _is_unique(view, tool.source) and is_wanted and not tool.model_only:
            listed.append(_under_own_name(tool))
    return listed


def _under_own_name(tool: Tool) -> Tool:
    fields = msgspec.json.decode(tool.definition)
    ui = fields.setdefault("_meta", {}).get("ui")
    fields["_meta"]["ui"] = (ui if isinstance(ui, dict) else {}) | {"visibility": ["app"]}
    definition = msgspec.json.encode(fields)
    return msgspec.structs.replace(tool, name=tool.source, listed=tool.source, definition=definition)


def with_view(definition: bytes, view: View, tool: Tool) -> bytes:
    """A definition that names its view by the URI which this endpoint serves, or names none."""
    rename, shows = view.renamer(view.config.mounts[tool.backend]), can_show(view, tool)
    if shows and rename is None:
        return definition

    def renamed(meta: dict[str, Any]) -> dict[str, Any]:
        """Servers repeat the URI under older keys, and under those of other hosts."""
        others = {key: value for key, value in meta.items() if value != tool.view}
        if not (shows and rename):
            return others
        return {key: others.get(key, rename(tool.view)) for key in meta}

    fields = msgspec.json.decode(definition)
    meta = fields["_meta"] = renamed(fields["_meta"])
    if isinstance(meta.get("ui"), dict):
        meta["ui"] = renamed(meta["ui"])
    return msgspec.json.encode(fields)
