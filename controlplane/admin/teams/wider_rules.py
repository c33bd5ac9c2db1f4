"""Finds an edit of a backend that would free its tools from a rule which the editor cannot change.

Rules know tools by their names and hints, and an editor can change both. Five ways are closed here:

- a tool that stays the same operation, but gets another name or other hints;
- a tool that a rule names, which goes so that it can come back under another name;
- a new tool beside one that a rule names, which may be the same operation under a second name and path;
- an override that would do so once its tool is mounted or discovered;
- the same server under another backend's name, whether as a second backend or after the first has gone.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from controlplane.admin.teams.allowed import why_not
from controlplane.api.roles import Scope
from controlplane.catalogs.hints import Restriction, same_operations
from controlplane.state.version import State
from toolway.catalog import Tool, decode_catalog
from toolway.catalog.shaping import ToolSettings
from toolway.cluster.restrictions import resources, restricts
from toolway.v1.backend_pb2 import Backend

# What a server may say of a tool: nothing, or that it is as safe as can be.
_GIVEN_HINTS: tuple[dict[str, Any], ...] = ({}, {"readOnlyHint": True})


class WiderRules:
    def __init__(self, state: State, scope: Scope) -> None:
        self._scope = scope
        self._rules = [
            Restriction(rule)
            for title, rule in resources(state.snapshot())
            if restricts(rule) and why_not(scope, title.partition("/")[0], rule)
        ]

    def _touching(self, backend: str) -> list[Restriction]:
        return [rule for rule in self._rules if rule.touches(backend)]

    def why_freed(self, old: Backend | None, new: Backend, before: bytes, after: bytes) -> str:
        """Says which tool some wider rule would hold back less, or nothing. Takes the encoded catalogs."""
        if not (rules := self._touching(new.name)):
            return ""
        had, has = (
            decode_catalog(each).tools if each and before != after else [] for each in (before, after)
        )
        for was, now in (*_overridden(old or Backend(name=new.name), new), *same_operations(had, has)):
            if any(rule.lifted(was, now) for rule in rules):
                return f"the new name or hints of {was.name} would lift a wider rule. Ask an owner."
        for rule in rules:
            if tool := rule.dropped(had, has):
                return f"a wider rule names {tool.name}, so only an owner may remove or rename it."
            if tool := rule.renamed(had, has):
                return f"a new name for {tool.name} would lift a wider rule. Ask an owner."
            if tool := rule.doubled(had, has):
                return (
                    f"a wider rule names {tool.name}, so only an owner may add a tool that could do its work."
                )
        return ""

    def single_out(self, backend: str, catalog: bytes) -> bool:
        """Whether the backend's tools would be held back less under another name within the scope."""
        if not (rules := self._touching(backend)):
            return False
        names = {entry.replace("*", "0") for entry in self._scope.entries} - {backend}
        unknown = Tool(backend=backend, name="", source="", definition=b"{}")
        tools = (unknown, *(decode_catalog(catalog).tools if catalog else ()))
        for name in names:
            if not all(rule.touches(name) for rule in rules):
                return True
            for tool in tools:
                moved = replace(tool, backend=name, listed=name + tool.listed.removeprefix(backend))
                if any(rule.lifted(tool, moved) for rule in rules):
                    return True
        return False


def _overridden(old: Backend, new: Backend) -> Iterator[tuple[Tool, Tool]]:
    """What the old and the new override would make of each tool, whatever the server says of it."""
    for key in old.tools.keys() | new.tools.keys():
        if old.tools.get(key) != new.tools.get(key):
            for given in _GIVEN_HINTS:
                shapes = ToolSettings(old, key), ToolSettings(new, key)
                was, now = (shape.tool(shape.name or key, shape.hints(given), b"{}") for shape in shapes)
                yield was, now
