"""Finds a change to what is said of a tool that would lift a rule, such as `deny` when `tool.destructive`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from toolway.catalog import Tool, decode_catalog
from toolway.cluster.restrictions import resources, restricts
from toolway.cluster.snapshot import Snapshot
from toolway.policy.conditions import Condition, route_of, target_facts
from toolway.policy.patterns import Patterns, Target
from toolway.v1.access_pb2 import Policy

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
        self._condition = Condition(when) if (when := getattr(rule, "when", "")) else None

    def touches(self, backend: str) -> bool:
        return any(pattern.touches(backend) for pattern in self.patterns.all)

    def dropped(self, before: Sequence[Tool], after: Sequence[Tool]) -> Tool | None:
        """A tool that the rule names in full, and that has gone. It could come back under any name."""
        kept = {tool.source for tool in after}
        gone = (tool for tool in before if tool.source not in kept)
        return next((tool for tool in gone if self._whole_names.match(Target.of(tool))), None)

    def lifted(self, was: Tool, now: Tool) -> bool:
        """Whether the rule could stop a call of the first tool and let the same call of the second pass."""
        old, new, condition = Target.of(was), Target.of(now), self._condition
        if not self.patterns.match(old):
            return False
        if self.patterns.match(new):
            return condition is not None and _lifts(condition, True, target_facts(old), target_facts(new))
        is_settled = condition and not (condition.on_caller or condition.on_args)
        return not (condition and is_settled and condition.evaluate({"tool": target_facts(old)}) is False)


def changed(tools: Sequence[Tool], known: Mapping[str, Hints]) -> list[tuple[Tool, Hints]]:
    """Each tool whose hints differ from those that its listed name last had, with those."""
    return [
        (tool, known[tool.listed])
        for tool in tools
        if tool.listed in known and known[tool.listed] != Hints.of(tool)
    ]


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


def beyond_a_team(snapshot: Snapshot, backend: str, served: bytes, offered: bytes) -> Iterator[str]:
    """A sentence for each change between two catalogs that an editor might not be allowed to make.

    A team may run its backend's server or publish its document, so a refresh can stand in for an edit.
    """
    before, after = decode_catalog(served), decode_catalog(offered)
    for origin in sorted(set(after.origins) - set(before.origins)):
        yield f"its calls would go to {origin}"
    pairs = [pair for pair in same_operations(before.tools, after.tools) if pair[0].source != pair[1].source]
    for name, resource in resources(snapshot):
        if (
            restricts(resource)
            and not resource.metadata.delegated
            and (rule := Restriction(resource)).touches(backend)
        ):
            renamed = (was for was, now in pairs if rule.lifted(was, now))
            if tool := rule.dropped(before.tools, after.tools) or next(renamed, None):
                yield f"{name} holds back {tool.name}, which has gone or has a new name"


def same_operations(before: Sequence[Tool], after: Sequence[Tool]) -> Iterator[tuple[Tool, Tool]]:
    """Pairs the tools that have the same name at their source, or the same method and path."""
    known = {key: tool for tool in before for key in _keys(tool)}
    for tool in after:
        yield from ((known[key], tool) for key in _keys(tool) if key in known)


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
