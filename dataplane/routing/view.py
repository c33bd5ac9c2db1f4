"""What one caller sees at one endpoint, and under which names."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount, UserCatalog
from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.guards.inspection import Inspection
from dataplane.guards.selection import Guards
from dataplane.protocol.results import Rename
from dataplane.routing.config import Config
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.policy import Decision
from toolway.policy.patterns import PROMPT, RESOURCE, Target

# Common clients take 40 to 128 tools. With more than this, /mcp lists the search tools instead.
MAX_LISTED_TOOLS = 40
# One entry for each endpoint and distinct set of rights in use.
MAX_MEMO_ENTRIES = 4096
# Policies try each spelling of a URI, so a longer one is refused. Web servers take a quarter of this.
MAX_URI_CHARACTERS = 32 * 1024
# On /mcp a resource is `<backend>+<uri>`. That is still a URI, which older clients insist on.
URI_JOINT = "+"
# The view of an MCP App must keep this scheme, so it is `ui://<backend>+<the rest>`.
VIEW_SCHEME = "ui://"

T = TypeVar("T")
_NO_HANDLES: Mapping[str, SessionHandle] = {}


class Endpoint(NamedTuple):
    # A backend or toolset, or empty for /mcp.
    name: str = ""
    # The value of `?tools=`.
    mode: str = ""
    # The value of `?results=`.
    results: str = ""


def _prefixed(prefix: str, uri: str) -> str:
    if uri.startswith(VIEW_SCHEME):
        return VIEW_SCHEME + prefix + uri.removeprefix(VIEW_SCHEME)
    return prefix + uri


class View:
    """A hidden tool, prompt or resource is absent here, exactly as one that does not exist.

    A tool that is meant only for an MCP App is absent too, so that no model meets it. `apps.py` finds it.
    """

    __slots__ = ("caller", "config", "endpoint", "handles", "mount", "rights")

    def __init__(self, config: Config, caller: Caller, endpoint: Endpoint) -> None:
        self.config, self.caller, self.endpoint = config, caller, endpoint
        self.rights = config.access.rights(caller)
        # Set where the endpoint is one backend, whose names are then used as they are.
        self.mount = config.mounts.get(endpoint.name)
        # The backend sessions of the request's own session, by backend.
        self.handles = _NO_HANDLES

    @property
    def guards(self) -> Guards:
        return self.config.guards.of(self.caller)

    def inspection_at(self, backend: str, kind: str = "") -> Inspection | None:
        """For what a backend sends that belongs to no one tool, prompt or resource."""
        return self.guards.at(backend, kind).inspection(self.caller, backend) if self.config.guards else None

    def shown_tool(self, name: str) -> Tool | None:
        """A tool with its definition as guards leave it. It is for showing, and never for calling."""
        return self.guards.shown(self.tool(name))

    def exists(self) -> bool:
        name = self.endpoint.name
        if self.mount:
            return self.rights.reaches(name)
        return not name or name in self.config.snapshot.toolsets

    def tool(self, name: str, *, or_app_only: bool = False) -> Tool | None:
        tool = self._any_tool(name)
        if tool is None or (tool.app_only and not or_app_only):
            return None
        return tool if self.rights.sees(tool) and self._holds(tool) else None

    def _any_tool(self, name: str) -> Tool | None:
        tool = self.mount.tools.get(name) if self.mount else self.config.snapshot.tools.get(name)
        if tool is None:
            found = ((own.by_name if self.mount else own.by_listed).get(name) for own in self.personal())
            tool = next(filter(None, found), None)
        return tool

    def hiding_tool(self, name: str) -> Decision | None:
        """The decision that hides a tool which exists. It is for the audit log, and never for the caller."""
        tool = self._any_tool(name)
        return self._hiding(Target.of(tool)) if tool else None

    def hiding_prompt(self, name: str) -> Decision | None:
        backend, _, own = (self.mount.name, "", name) if self.mount else name.partition("__")
        mount = self.config.mounts.get(backend)
        exists = mount and any(own == prompt["name"] for prompt in self._prompts_of(mount))
        return self._hiding(Target(PROMPT, backend, own)) if exists else None

    def hiding_resource(self, uri: str) -> Decision | None:
        mounts = [self.mount] if self.mount else self.config.mounts.values()
        found = self._resource_among([mount for mount in mounts if mount.offers("resources")], uri)
        return self._hiding(Target(RESOURCE, found[0].name, found[1])) if found else None

    def _hiding(self, target: Target) -> Decision | None:
        ruling = self.rights.ruling_on(target)
        return None if ruling.visible else ruling.decision

    def personal(self) -> tuple[UserCatalog, ...]:
        """The caller's own catalogs, as far as they are loaded."""
        mounts = [mount for mount in self.config.per_user if self.mount in (None, mount)]
        users = (mount.user_catalogs.get(self.caller.subject) for mount in mounts)
        return tuple(filter(None, (*users, *map(self._additions, self.handles))))

    def _additions(self, backend: str) -> UserCatalog | None:
        """What the caller's open session at a backend has added to its catalog, if anything."""
        mount, handle = self.config.mounts.get(backend), self.handles.get(backend)
        is_here = mount and handle and self.mount in (None, mount) and handle.session.is_open
        own = mount.session_catalogs.get(handle) if mount and handle and is_here else None
        return own if own and (own.catalog.tools or own.catalog.prompts) else None

    def personal_tools(self) -> list[Tool]:
        tools = (tool for own in self.personal() for tool in own.catalog.tools)
        return [tool for tool in tools if self.rights.sees(tool) and self._holds(tool) and not tool.app_only]

    def _holds(self, tool: Tool) -> bool:
        name = self.endpoint.name
        return not name or (tool.backend == name if self.mount else self.config.access.in_toolset(name, tool))

    def name_of(self, tool: Tool) -> str:
        return tool.name if self.mount else tool.listed

    def tools(self) -> Sequence[Tool]:
        if self._has_app_only_tools():
            return self.memo("model's tools", lambda: [tool for tool in self._tools() if not tool.app_only])
        return self._tools()

    def _has_app_only_tools(self) -> bool:
        memo, key = self.config.memo, "has app-only tools"
        if key not in memo:
            memo[key] = any(tool.app_only for tool in self.config.snapshot.tools.values())
        return bool(memo[key])

    def _tools(self) -> Sequence[Tool]:
        if self.mount:
            tools = self.rights.visible_of(self.mount.name)
        elif name := self.endpoint.name:
            tools = self.memo(
                "tools", lambda: list(filter(self.rights.sees, self.config.access.toolset(name)))
            )
        else:
            tools = self.rights.visible()
        own = self.personal_tools()
        return [*tools, *own] if own else tools

    def searches(self) -> bool:
        """Whether the list shows the search tools in place of the caller's own."""
        if self.mount or self.endpoint.mode:
            return self.endpoint.mode == "search" and not self.mount
        return not self.endpoint.name and len(self.tools()) > MAX_LISTED_TOOLS

    def holds_results(self) -> bool:
        """A result is held only where the caller has `read_result`, which a backend's own tool may hide."""
        if self.endpoint.results == "whole" or (self.mount and self.tool("read_result")):
            return False
        return self.rights.may_use_built_in("read_result")

    def may_break_output_schema(self, tool: Tool) -> bool:
        """Such a tool is listed without its `outputSchema`."""
        return self.endpoint.results == "held" or self.guards.changes_results(tool)

    def listed(self) -> Sequence[Tool]:
        if self.searches():
            tools: Sequence[Tool] = [t for t in self.rights.pinned() if self._holds(t) and not t.app_only]
        else:
            tools = self.tools()
        return self.memo("listed", partial(self.guards.all_shown, tools)) if self.config.guards else tools

    def offering(self, capability: str, feature: str = "") -> list[Mount]:
        """The backends here that have prompts or resources. A toolset has none."""
        mounts = [self.mount] if self.mount else [] if self.endpoint.name else self.config.mounts.values()
        return [m for m in mounts if m.offers(capability, feature) and self.rights.reaches(m.name)]

    def prompts(self) -> list[dict[str, Any]]:
        return self.memo("prompts", self._prompts)

    def _prompts(self) -> list[dict[str, Any]]:
        guards = self.guards
        return [
            shown if self.mount else shown | {"name": f"{mount.name}__{prompt['name']}"}
            for mount in self.offering("prompts")
            for prompt in self._prompts_of(mount)
            if self.rights.sees_prompt(mount.name, prompt["name"])
            and (shown := guards.shown_prompt(mount.name, prompt))
        ]

    def prompt(self, name: str) -> tuple[Mount, str] | None:
        """A prompt's backend, and its own name there."""
        backend, _, own = (self.mount.name, "", name) if self.mount else name.partition("__")
        for mount in self.offering("prompts"):
            if mount.name == backend and any(own == prompt["name"] for prompt in self._prompts_of(mount)):
                return (mount, own) if self.rights.sees_prompt(backend, own) else None
        return None

    def _prompts_of(self, mount: Mount) -> list[dict[str, Any]]:
        own = mount.user_catalogs.get(self.caller.subject)
        catalog = own.catalog if own else mount.catalog
        prompts, added = catalog.prompts if catalog else [], self._additions(mount.name)
        return prompts + added.catalog.prompts if added else prompts

    def resource(self, uri: str) -> tuple[Mount, str] | None:
        """A resource's backend, and its own URI there. A bare URI is fine while one backend has resources."""
        if len(uri) > MAX_URI_CHARACTERS:
            raise RpcError(INVALID_PARAMS, f"A URI may have {MAX_URI_CHARACTERS} characters at most")
        found = self._resource_among(self.offering("resources"), uri)
        return found if found and self.rights.sees_resource(found[0].name, found[1]) else None

    def _resource_among(self, mounts: list[Mount], uri: str) -> tuple[Mount, str] | None:
        backend, joint, own = uri.partition(URI_JOINT)
        if backend.startswith(VIEW_SCHEME):
            backend, own = backend.removeprefix(VIEW_SCHEME), VIEW_SCHEME + own
        named = [mount for mount in mounts if mount.name == backend] if joint and not self.mount else []
        mounts, own = (named, own) if named else (mounts, uri)
        return (mounts[0], own) if len(mounts) == 1 else None

    def renamer(self, mount: Mount) -> Rename | None:
        """From the backend's URIs to this endpoint's, where they differ."""
        if self.endpoint.name or not mount.has_resources:
            return None
        return partial(_prefixed, mount.name + URI_JOINT)

    def key(self) -> Hashable:
        """Equal for views that show the same."""
        return self.rights.key, self.endpoint, self.personal(), self.guards.rules

    def memo(self, what: str, work: Callable[[], T]) -> T:
        key = what, self.key()
        if key not in self.config.memo:
            remember(self.config.memo, key, work(), MAX_MEMO_ENTRIES)
        found: T = self.config.memo[key]
        return found
