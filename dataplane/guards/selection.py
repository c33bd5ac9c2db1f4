"""Picks the guards for a caller, and among them those for one tool, prompt, resource or backend."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from dataplane.guards.definitions import Definitions
from dataplane.guards.inspection import Inspection
from dataplane.guards.rule import DEFINITIONS, MASK, RESULTS, Offload, Rule
from dataplane.protocol.jsonrpc import encode, read
from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.policy.patterns import PROMPT, Target
from toolway.v1.oversight_pb2 import Guard


class Guards:
    """Some guards, in the order in which they run. It is false if there are none."""

    __slots__ = ("_definitions", "_for_everyone", "rules")

    def __init__(self, rules: Iterable[Rule] = (), definitions: Definitions | None = None) -> None:
        self.rules = tuple(rules)
        self._definitions = definitions or Definitions()
        self._for_everyone = not any(rule.subjects for rule in self.rules)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def _only(self, rules: Iterable[Rule]) -> "Guards":
        return Guards(rules, self._definitions)

    def of(self, caller: Caller) -> "Guards":
        if self._for_everyone:
            return self
        subjects = set(caller.subjects())
        return self._only(rule for rule in self.rules if not rule.subjects or rule.subjects & subjects)

    def on(self, target: Target) -> "Guards":
        return self._only(rule for rule in self.rules if rule.tools.match(target))

    def at(self, backend: str, kind: str = "") -> "Guards":
        """For what belongs to no one tool: every guard that covers anything, or any `kind`, of a backend."""

        def covers(rule: Rule) -> bool:
            return any(kind in ("", *one.kinds) and one.touches(backend) for one in rule.tools.all)

        return self._only(filter(covers, self.rules))

    def by_owners(self) -> "Guards":
        return self._only(rule for rule in self.rules if not rule.guard.metadata.delegated)

    def inspection(self, caller: Caller, name: str) -> Inspection | None:
        return Inspection(self.rules, caller, name) if self.rules else None

    def changes_results(self, tool: Tool) -> bool:
        changing = (rule for rule in self.rules if RESULTS in rule.inspects and rule.action == MASK)
        return any(rule.tools.match(Target.of(tool)) for rule in changing)

    def shown(self, tool: Tool | None) -> Tool | None:
        """The tool with its definition masked, or None if that is blocked."""
        if not (tool and self._on_definitions()):
            return tool
        rules = self.on(Target.of(tool))._on_definitions()
        return self._definitions.tool(rules, tool) if rules else tool

    def all_shown(self, tools: Iterable[Tool]) -> list[Tool]:
        return list(filter(None, map(self.shown, tools)))

    def shown_prompt(self, backend: str, prompt: dict[str, Any]) -> dict[str, Any] | None:
        if not (rules := self.on(Target(PROMPT, backend, prompt["name"]))._on_definitions()):
            return prompt
        json = self._definitions.json(rules, f"prompt:{backend}__{prompt['name']}", encode(prompt))
        return None if json is None else read(json, dict[str, Any]) | {"name": prompt["name"]}

    def shown_text(self, backend: str, text: str) -> str:
        """For what a backend says of itself. It is empty if it is blocked."""
        return self._definitions.text(self.at(backend)._on_definitions(), backend, text) or ""

    def shown_json(self, backend: str, json: bytes) -> bytes | None:
        return self._definitions.json(self.at(backend)._on_definitions(), backend, json)

    def _on_definitions(self) -> list[Rule]:
        return [rule for rule in self.rules if DEFINITIONS in rule.inspects]

    def retire(self, successor: "Guards") -> None:
        for rule in set(self.rules).difference(successor.rules):
            if rule.checker:
                rule.checker.retire()


async def build_guards(configs: Mapping[str, Guard], previous: Guards, offload: Offload) -> Guards:
    """Compiles those that have changed, and lets calls run meanwhile."""
    kept = {rule.name: rule for rule in previous.rules if configs.get(rule.name) == rule.guard}
    if len(kept) == len(configs) == len(previous.rules):
        return previous
    rules = [kept.get(name) or await asyncio.to_thread(Rule, configs[name], offload) for name in configs]
    return Guards(sorted(rules, key=lambda rule: rule.rank))
