"""Finds a change to a backend's tools that would lift a rule, such as `deny` when `tool.destructive`.

Rules know a tool by its name and hints, and its backend chooses both. So a tool is compared with what it was,
a new one with a tool that claims nothing, and one that has gone with those that came in its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolway.catalog import Tool, decode_catalog
from toolway.catalog.shaping import ToolSettings
from toolway.cluster.restrictions import resources, restricts
from toolway.cluster.snapshot import Snapshot
from toolway.policy.conditions import Condition, route_of, target_facts
from toolway.policy.near_misses import backend_in
from toolway.policy.patterns import Patterns, Target
from toolway.v1.access_pb2 import Policy
from toolway.v1.backend_pb2 import Backend

Facts = Mapping[str, Any]


class Hints(NamedTuple):
    """What a backend says of a tool, beside its name, that a condition can read."""

    read_only: bool
    destructive: bool
    idempotent: bool
    method: str = ""
    path: str = ""
    tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, tool: Tool) -> "Hints":
        route = route_of(tool)
        return cls(tool.read_only, tool.destructive, tool.idempotent, route.method, route.path, route.tags)


# What a tool that says nothing has. Any other value claims that the tool is safer.
_CAUTIOUS = {"read_only": False, "destructive": True, "idempotent": False}


class Restriction:
    """The side of a rule that holds callers back: a policy's `deny`, or the `tools` of any other rule."""

    def __init__(self, rule: Any) -> None:
        self.patterns = Patterns(rule.deny if isinstance(rule, Policy) else rule.tools or ["*"], loose=True)
        self._whole_names = Patterns((p.text for p in self.patterns.all if "*" not in p.text), loose=True)
        own = (p.text for p in self.patterns.all if "*" not in backend_in(p.text))
        self._of_one_backend = Patterns(own, loose=True)
        self._condition = Condition(when) if (when := getattr(rule, "when", "")) else None

    def touches(self, backend: str) -> bool:
        return any(pattern.touches(backend) for pattern in self.patterns.all)

    def dropped(self, before: Sequence[Tool], after: Sequence[Tool]) -> Tool | None:
        """A tool that the rule names in full, and that has gone. It could come back under any name."""
        kept = {tool.source for tool in after}
        gone = (tool for tool in before if tool.source not in kept)
        return next((tool for tool in gone if self._whole_names.match(Target.of(tool))), None)

    def renamed(self, before: Sequence[Tool], after: Sequence[Tool]) -> Tool | None:
        """A tool that the rule holds back, and that may now be offered under a name which it does not."""
        pairs = (pair for pair in same_operations(before, after) if pair[0].source != pair[1].source)
        freed = (was for was, now in pairs if self.lifted(was, now))
        return next(freed, None) or self._passed(_unpaired(before, after), _unpaired(after, before))

    def doubled(self, before: Sequence[Tool], after: Sequence[Tool]) -> Tool | None:
        """A tool that the rule picks from this very backend, and whose work a new tool might do."""
        named = [tool for tool in before if self._of_one_backend.match(Target.of(tool))]
        return self._passed(named, _unpaired(after, before))

    def _passed(self, old: Sequence[Tool], new: Sequence[Tool]) -> Tool | None:
        """One of `old` that would be held back less under the name and path of a new tool of its method."""
        held = {route_of(was).method: was for was in old if self._may_hold(was)}
        for now in new:
            if was := held.get(route_of(now).method):
                hints = {hint: getattr(was, hint) for hint in _CAUTIOUS}
                if self.lifted(was, replace(now, **hints)):
                    return was
        return None

    def _may_hold(self, tool: Tool) -> bool:
        target, condition = Target.of(tool), self._condition
        if not self.patterns.match(target):
            return False
        is_settled = condition and not (condition.on_caller or condition.on_args)
        return not (condition and is_settled and condition.evaluate({"tool": target_facts(target)}) is False)

    def lifted(self, was: Tool, now: Tool) -> bool:
        """Whether the rule could stop a call of the first tool and let the same call of the second pass."""
        old, new, condition = Target.of(was), Target.of(now), self._condition
        if not self.patterns.match(old):
            return False
        if self.patterns.match(new):
            return condition is not None and _lifts(condition, True, target_facts(old), target_facts(new))
        return self._may_hold(was)


def changed(backend: Backend, tools: Sequence[Tool], known: Mapping[str, Hints]) -> list[tuple[Tool, Hints]]:
    """Each tool whose hints differ from those that its listed name last had, with those.

    A server's first tools are taken at their word. A REST tool's hints follow from the method that is sent.
    """

    def former(tool: Tool) -> Hints:
        if tool.listed in known:
            return known[tool.listed]
        if backend.openapi or backend.trust_hints or tool.connects or not known:
            return Hints.of(tool)
        return Hints(*ToolSettings(backend, tool.source).stated_hints())

    return [(tool, hints) for tool in tools if (hints := former(tool)) != Hints.of(tool)]


def lifted(snapshot: Snapshot, changes: Sequence[tuple[Tool, Hints]]) -> Iterator[str]:
    """A sentence for each rule that would hold one of these tools back less than before."""
    for name, rule in resources(snapshot) if changes else ():
        if not (when := getattr(rule, "when", "")):
            continue
        condition, sides = Condition(when), [(Restriction(rule).patterns, True)]
        if isinstance(rule, Policy):
            sides.append((Patterns(rule.allow), False))
        for patterns, holds_back in sides:
            for tool, before in changes:
                if patterns.match(target := Target.of(tool)):
                    facts = target_facts(target)
                    if _lifts(condition, holds_back, facts | before._asdict(), facts):
                        yield f"the new hints of {tool.name} would lift {name}"
                        break


def escapes(snapshot: Snapshot, backend: Backend, served: bytes, offered: bytes) -> Iterator[str]:
    """A sentence for each change between two catalogs that would take a tool out of a rule's reach.

    A team may run its backend's server or publish its document, so a refresh can stand in for an edit.
    On such a backend, whatever an editor might not be allowed to do counts too.
    """
    restricting = ((name, each, Restriction(each)) for name, each in resources(snapshot) if restricts(each))
    rules = [rule for rule in restricting if rule[2].touches(backend.name)]
    is_a_teams = backend.metadata.delegated
    if not (rules or is_a_teams):
        return
    before, after = decode_catalog(served), decode_catalog(offered)
    for origin in sorted(set(after.origins) - set(before.origins)) if is_a_teams else ():
        yield f"its calls would go to {origin}"
    for name, resource, rule in rules:
        if tool := rule.renamed(before.tools, after.tools):
            yield f"{name} holds back {tool.name}, which may have a new name"
        if is_a_teams and not resource.metadata.delegated:
            if tool := rule.dropped(before.tools, after.tools):
                yield f"{name} holds back {tool.name}, which has gone"
            if tool := rule.doubled(before.tools, after.tools):
                yield f"{name} holds back {tool.name}, whose work a new tool might do"


def same_operations(before: Sequence[Tool], after: Sequence[Tool]) -> Iterator[tuple[Tool, Tool]]:
    """Pairs the tools that have the same name at their source, or the same method and path."""
    known = {key: tool for tool in before for key in _keys(tool)}
    for tool in after:
        yield from ((known[key], tool) for key in _keys(tool) if key in known)


def _unpaired(tools: Sequence[Tool], others: Sequence[Tool]) -> list[Tool]:
    known = {key for tool in others for key in _keys(tool)}
    return [tool for tool in tools if known.isdisjoint(_keys(tool))]


def _keys(tool: Tool) -> Sequence[tuple[str, ...]]:
    route = route_of(tool)
    # The name of a path's parameter makes no difference to the server.
    path = "/".join("{}" if step.startswith("{") else step for step in route.path.split("/") if step)
    return [(tool.source,), (route.method, path)] if route.method else [(tool.source,)]


def _lifts(condition: Condition, holds_back: bool, old: Facts, new: Facts) -> bool:
    """`holds_back` says whether a condition that holds then holds a caller back."""
    if not condition.on_tool or old == new:
        return False
    if not (condition.on_caller or condition.on_args):
        was, now = (condition.evaluate({"tool": facts}) for facts in (old, new))
        return (was is not False and now is False) if holds_back else (was is not True and now is True)
    # The outcome depends on the call, so any change that the condition reads counts, but to a cautious hint.
    read = condition.reads_of("tool", new)
    return any(old[fact] != new[fact] != _CAUTIOUS.get(fact) for fact in read)
