"""Finds a change of a backend's own hints that would lift a rule, such as `deny` when `tool.destructive`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from toolway.catalog import Tool
from toolway.cluster.restrictions import resources
from toolway.cluster.snapshot import Snapshot
from toolway.policy.conditions import Condition, target_facts
from toolway.policy.patterns import Patterns, Target
from toolway.v1.access_pb2 import Policy


class Hints(NamedTuple):
    read_only: bool
    destructive: bool
    idempotent: bool

    @classmethod
    def of(cls, tool: Tool) -> "Hints":
        return cls(tool.read_only, tool.destructive, tool.idempotent)


# What a tool that says nothing has. Any other value claims that the tool is safer.
_CAUTIOUS = Hints(read_only=False, destructive=True, idempotent=False)


def changed(tools: Sequence[Tool], known: Mapping[str, Hints]) -> list[tuple[Tool, Hints]]:
    """Each tool whose hints differ from those that its listed name last had, with those."""
    return [
        (tool, known[tool.listed]) for tool in tools if known.get(tool.listed) not in (None, Hints.of(tool))
    ]


def lifted(snapshot: Snapshot, changes: Sequence[tuple[Tool, Hints]]) -> Iterator[str]:
    """A sentence for each rule that would hold one of these tools back less than before."""
    for name, rule in resources(snapshot) if changes else ():
        if not (when := getattr(rule, "when", "")):
            continue
        condition = Condition(when)
        for patterns, holds_back in _sides(rule):
            for tool, before in changes:
                if patterns.match(Target.of(tool)) and _lifts(condition, holds_back, tool, before):
                    yield f"the new hints of {tool.name} would lift {name}"
                    break


def _sides(rule: Any) -> list[tuple[Patterns, bool]]:
    """The tools that a rule is about, and whether a condition that holds then holds a caller back."""
    if isinstance(rule, Policy):
        return [(Patterns(rule.deny, loose=True), True), (Patterns(rule.allow), False)]
    return [(Patterns(rule.tools or ["*"], loose=True), True)]


def _lifts(condition: Condition, holds_back: bool, tool: Tool, before: Hints) -> bool:
    if not condition.on_tool:
        return False
    old, new = (
        target_facts(Target.of(one)) for one in (msgspec.structs.replace(tool, **before._asdict()), tool)
    )
    if not (condition.on_caller or condition.on_args):
        was, now = (condition.evaluate({"tool": facts}) for facts in (old, new))
        return (was is not False and now is False) if holds_back else (was is not True and now is True)
    # The outcome depends on the call, so any claim to be safer counts if the condition reads it.
    read = condition.reads_of("tool", new)
    return any(
        hint in read and old[hint] == cautious != new[hint] for hint, cautious in _CAUTIOUS._asdict().items()
    )
