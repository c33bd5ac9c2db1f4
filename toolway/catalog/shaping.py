"""Applies a backend's `include`, `exclude`, `tools` and `trust_hints` to what it offers."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

from toolway.catalog import Catalog, Listing, Tool
from toolway.catalog.aliases import aliases_of
from toolway.catalog.definitions import repaired_prompt, repaired_tool, with_aliases
from toolway.catalog.mirrors import mirrors_of
from toolway.errors import UserError, nearest
from toolway.v1.backend_pb2 import Backend
from toolway.v1.shaping_pb2 import ToolFilter, ToolOverride

_HINTS = {"read_only": "readOnlyHint", "destructive": "destructiveHint", "idempotent": "idempotentHint"}
# It is no slip to exclude one of these although the document has no such operation yet.
HTTP_METHODS = ("GET", "PUT", "POST", "DELETE", "OPTIONS", "HEAD", "PATCH", "TRACE", "QUERY")


class ToolSettings:
    """What the config says of one tool."""

    def __init__(self, backend: Backend, *names: str) -> None:
        """`names` are those by which the config may know the tool, its source name first."""
        self._backend, self._names = backend, names
        self.key = next((name for name in names if name in backend.tools), None)
        self._override = ToolOverride() if self.key is None else backend.tools[self.key]
        self.name = self._override.name
        self.known_as = (*names, self.name)
        self.description = self._override.description
        self.select = self._override.select
        self.validate = self._override.validate or not self._override.HasField("validate")
        self.fixed: dict[str, Any] = {}
        if self._override.HasField("fixed"):
            self.fixed = _whole_numbers(dict(sorted(MessageToDict(self._override.fixed).items())))
        self.hidden = tuple(dict.fromkeys((*self._override.hidden, *self.fixed)))

    def mounted(self, tags: Sequence[str] = (), path: str = "", method: str = "") -> bool:
        def matches(wanted: ToolFilter) -> bool:
            return (
                _any_match(wanted.names, self.known_as)
                or _any_match(wanted.tags, tags)
                or _any_match(wanted.paths, [path])
                or _any_match((pattern.upper() for pattern in wanted.methods), [method.upper()])
            )

        include, exclude = self._backend.include, self._backend.exclude
        return (not include.ByteSize() or matches(include)) and not (exclude.ByteSize() and matches(exclude))

    def check_arguments(self, known: Collection[str], required: Collection[str]) -> None:
        """A misspelt name must not leave an argument open to agents."""
        for name in self.hidden:
            if name not in known:
                raise UserError(f"tools.{self.key}: there is no argument {name!r}.{nearest(name, known)}")
            if name in required and name not in self.fixed:
                raise UserError(f"tools.{self.key}: {name!r} is required, so give it a value under `fixed`")

    def hints(self, given: dict[str, Any]) -> dict[str, Any]:
        override = self._override
        stated = {hint: getattr(override, key) for key, hint in _HINTS.items() if override.HasField(key)}  # type: ignore[arg-type]
        if override.destructive:
            stated.setdefault("readOnlyHint", False)
        if override.read_only:
            stated.setdefault("destructiveHint", False)
        return given | stated

    def stated_hints(self) -> tuple[bool, bool, bool]:
        """Whether the tool is read-only, destructive and idempotent, by the config alone."""
        tool = self.tool("", self.hints({}), b"")
        return tool.read_only, tool.destructive, tool.idempotent

    def tool(self, name: str, hints: dict[str, Any], definition: bytes) -> Tool:
        # MCP's defaults: a tool that says nothing may destroy.
        read_only = hints.get("readOnlyHint") is True
        return Tool(
            backend=self._backend.name,
            name=name,
            source=self._names[0],
            definition=definition,
            read_only=read_only,
            destructive=not read_only and hints.get("destructiveHint") is not False,
            idempotent=read_only or hints.get("idempotentHint") is True,
            trusted_read_only=read_only and (self._override.read_only or self._backend.trust_hints),
            fixed=msgspec.json.encode(self.fixed, order="sorted") if self.fixed else b"",
            hidden=self.hidden,
            select=self.select,
        )


def catalog_of(backend: Backend, listing: Listing, *, strict: bool = False) -> Catalog:
    """An MCP server's catalog. A sound definition that the config leaves alone stays as the server gave it.

    With `strict`, a pattern under `exclude` that matches no tool is refused.
    """
    named = [entry for entry in listing.tools if _has_name(entry)]
    skipped = listing.faults + ["a tool without a name"] * (len(listing.tools) - len(named))
    shaped = [(ToolSettings(backend, entry["name"]), entry) for entry in named]
    unused = unused_overrides(backend, [shape for shape, _ in shaped], [entry["name"] for entry in named])
    skipped += [] if listing.per_user and not named else unused
    if named and not listing.per_user:
        names = {name for shape, _ in shaped for name in shape.known_as}
        skipped += unused_exclusions(backend, strict=strict and not listing.faults, names=names)
    shaped = [(shape, entry) for shape, entry in shaped if shape.mounted()]
    own_names = Counter(entry["name"] for shape, entry in shaped if shape.name in ("", entry["name"]))
    tools: dict[str, Tool] = {}
    for shape, entry in shaped:
        name = shape.name or entry["name"]
        try:
            if name in tools or (name != entry["name"] and name in own_names):
                raise UserError(f"another tool is named {name!r}")
            tools[name] = _shaped_tool(shape, name, entry)
        except UserError as error:
            skipped.append(f"{entry['name']}: {error}")
    prompts: dict[str, dict[str, Any]] = {}
    for entry in filter(_has_name, listing.prompts):
        try:
            prompts.setdefault(entry["name"], repaired_prompt(entry))
        except UserError as error:
            skipped.append(f"the prompt {entry['name']}: {error}")
    info, has_app = listing.server_info, any(tool.view for tool in tools.values())
    unmounted = {entry["name"] for entry in named} - {tool.source for tool in tools.values()}
    return Catalog(
        title=str(info.get("title") or info.get("name") or ""),
        description=listing.instructions or str(info.get("description") or ""),
        server_info=info,
        capabilities=listing.capabilities,
        prompts=list(prompts.values()),
        per_user=listing.per_user,
        skipped=skipped,
        unmounted=sorted(unmounted) if has_app else [],
        tools=list(tools.values()),
    )


def unused_overrides(backend: Backend, shapes: Iterable[ToolSettings], names: Collection[str]) -> list[str]:
    unused = backend.tools.keys() - {shape.key for shape in shapes}
    return [f"tools.{key}: there is no such tool.{nearest(key, names)}" for key in sorted(unused)]


def unused_exclusions(backend: Backend, *, strict: bool, **offered: Collection[str]) -> list[str]:
    """A misspelt pattern would mount what it was meant to hide. `offered` is by the fields of `exclude`.

    With `strict` the first such pattern is refused. Without, the backend has dropped what it matched.
    """
    if backend.openapi:
        offered["methods"] = {*HTTP_METHODS, *offered["methods"]}
    unused = []
    for field, patterns in backend.exclude.ListFields():
        known = [value for value in offered.get(field.name, ()) if value]
        for pattern in patterns:
            if not _any_match([pattern.upper() if field.name == "methods" else pattern], known):
                fault = f"exclude.{field.name}: {pattern!r} matches nothing.{nearest(pattern, known)}"
                if strict:
                    raise UserError(fault)
                unused.append(fault)
    return unused


def _shaped_tool(shape: ToolSettings, name: str, entry: dict[str, Any]) -> Tool:
    definition = repaired_tool({key: value for key, value in entry.items() if key != "name"})
    schema = definition["inputSchema"]
    task_support = definition.get("execution", {}).get("taskSupport")
    if task_support == "required":
        # The gateway runs the task for a client that asks for none.
        definition["execution"]["taskSupport"] = "optional"
    mirrored = {mirror.path[0] for mirror in mirrors_of(schema)}
    if shape.hidden:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        shape.check_arguments(properties or shape.hidden, required)
        schema["properties"] = {key: part for key, part in properties.items() if key not in shape.hidden}
        schema["required"] = [key for key in required if key not in shape.hidden]
    # A client and the server must agree on the name of an argument that goes into a header.
    aliases = {
        alias: own
        for alias, own in aliases_of([*schema.get("properties", ()), *shape.hidden]).items()
        if own not in mirrored and own not in shape.hidden
    }
    if aliases or shape.hidden:
        definition["inputSchema"] = with_aliases(schema, aliases)
    if not name.isascii():
        # It is listed on /mcp in Latin letters, which say less than the name itself.
        definition["description"] = f"{name}: {definition.get('description', '')}".removesuffix(": ")
    if shape.select:
        # Clients would discard what `select` keeps, since it no longer fits the schema.
        definition.pop("outputSchema", None)
    if shape.description:
        definition["description"] = shape.description
    if hints := shape.hints(definition.get("annotations", {})):
        definition["annotations"] = hints
    tool = shape.tool(name, hints, msgspec.json.encode(definition))
    tool.aliases = aliases
    tool.task_support = task_support if task_support in ("optional", "required") else ""
    _note_app(tool, definition.get("_meta", {}))
    return tool


def _note_app(tool: Tool, meta: dict[str, Any]) -> None:
    """Takes what MCP Apps says of a tool. Older servers name its view under a flat key."""
    ui = meta["ui"] if isinstance(meta.get("ui"), dict) else {}
    view, visibility = ui.get("resourceUri") or meta.get("ui/resourceUri"), ui.get("visibility")
    tool.view = view if isinstance(view, str) else ""
    if isinstance(visibility, list):
        tool.app_only, tool.model_only = "model" not in visibility, "app" not in visibility


def _has_name(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and entry["name"] != ""


def _any_match(patterns: Iterable[str], values: Sequence[str]) -> bool:
    return any(
        value == pattern or fnmatchcase(value, pattern) for pattern in patterns for value in values if value
    )


def _whole_numbers(value: Any) -> Any:
    """Protobuf holds every number as a double, and a backend may refuse 5.0 for 5."""
    if isinstance(value, dict):
        return {key: _whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
