"""Each caller's rights under one version of the config.

Nothing is worked out until it is asked for, and then it is shared as widely as it holds:

- callers whom the same rules name share a `_View`;
- views in which the same rules touch a backend share a `_Section`, which remembers each tool's ruling.

So a repeated decision takes two lookups, whatever the numbers of identities, policies and tools.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

from toolway.caching import remember
from toolway.catalog import Tool
from toolway.cluster.restrictions import resources, restricts_group
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.policy.conditions import caller_facts
from toolway.policy.patterns import HINT_KINDS, KINDS, PROMPT, RESOURCE, TOOL, Patterns, Shelf, Target
from toolway.policy.rules import Decision, Rule, Ruling, may_allow, rule_on, rule_on_connecting
from toolway.v1.access_pb2 import Policy

# These bound the memory of what is remembered. Whatever is dropped is worked out again.
MAX_CALLERS = 50_000
MAX_VIEWS = 20_000
MAX_RULINGS = 200_000
# A list can hold every tool, so far fewer are kept.
MAX_LISTS = 512


class _Section:
    """The rules of a view that touch one backend."""

    __slots__ = ("caller", "rules", "rulings", "tools", "visible")

    def __init__(self, rules: tuple[Rule, ...], caller: Mapping[str, Any]) -> None:
        self.rules = rules
        # Of any one caller who shares it: they differ in nothing that these rules read before a call.
        self.caller = caller
        self.rulings: dict[str, Ruling] = {}
        # The backend's tools, and which of them are visible.
        self.tools: Sequence[Tool] | None = None
        self.visible: Sequence[Tool] = ()

    def rule_on(self, target: Target) -> Ruling:
        if target.tool and target.tool.connects:
            return rule_on_connecting(target, self.rules, self.caller)
        return rule_on(target, self.rules, self.caller)

    def visible_among(self, backend: str, tools: Shelf) -> Sequence[Tool]:
        if tools is not self.tools:
            may_see = any(pattern.touches(backend) for rule in self.rules for pattern in rule.allow.all)
            self.tools, self.visible = tools, self._sift(backend, tools) if may_see else ()
        return self.visible

    def _sift(self, backend: str, tools: Shelf) -> Sequence[Tool]:
        """Tools that the same patterns match and no condition tells apart are ruled on once."""
        marks: defaultdict[int, int] = defaultdict(int)
        sides = (side for rule in self.rules for side in ((rule.allow, False), (rule.deny, True)))
        for bit, (patterns, loose) in enumerate(sides):
            if not patterns.cover(TOOL, backend):
                for pattern in patterns.touching(TOOL, backend):
                    for place in tools.matching(pattern, loose):
                        marks[place] |= 1 << bit
        kinds = list(tools.hints)
        for place, mark in marks.items():
            kinds[place] += mark * HINT_KINDS
        if any(rule.condition and not rule.on_args and rule.condition.on_single_tools for rule in self.rules):
            kinds = list(range(len(tools)))
        samples = dict(zip(kinds, tools, strict=True))
        shown = {kind for kind, tool in samples.items() if self.rule_on(Target.of(tool)).visible}
        return tools if len(shown) == len(samples) else list(compress(tools, map(shown.__contains__, kinds)))


class _View:
    __slots__ = ("denied_built_ins", "pinned", "pins", "rights", "rules", "sections")

    def __init__(self, rules: tuple[tuple[Rule, str], ...], pins: tuple[str, ...]) -> None:
        # Each rule, with what it reads of the caller before a call.
        self.rules = rules
        self.denied_built_ins = {name for rule, _ in rules for name in rule.denied_built_ins}
        self.pins = pins
        self.sections: dict[str, _Section] = {}
        self.pinned: Sequence[Tool] | None = None
        # Shared by its callers, unless a rule tells them apart at call time.
        self.rights: Rights | None = None


class Rights:
    """What one caller may see and use."""

    __slots__ = ("_access", "_caller", "_sections", "_view", "key")

    def __init__(self, access: "Access", view: _View, caller: Mapping[str, Any]) -> None:
        self._access, self._view, self._caller, self._sections = access, view, caller, view.sections
        # Callers with equal keys see the same.
        self.key: Hashable = view

    @property
    def facts(self) -> Mapping[str, Any]:
        """What conditions see as `caller`."""
        return self._caller

    def sees(self, tool: Tool) -> bool:
        return self.ruling(tool).visible

    def may_use_built_in(self, name: str) -> bool:
        return name not in self._view.denied_built_ins

    def needs_arguments(self, tool: Tool) -> bool:
        return self.ruling(tool).needs_arguments

    def decide(self, tool: Tool, arguments: Mapping[str, Any] | None) -> Decision:
        """`arguments` are the canonical ones, and may be None unless `needs_arguments`."""
        ruling = self.ruling(tool)
        return ruling.decision if ruling.final else ruling.decide(self._caller, arguments)

    def ruling(self, tool: Tool) -> Ruling:
        section = self._sections.get(tool.backend) or self._section(tool.backend)
        ruling = section.rulings.get(tool.name)
        if ruling is None or ruling.target[3] is not tool:
            self._access.make_room()
            ruling = section.rulings[tool.name] = section.rule_on(Target.of(tool))
        return ruling

    def visible(self) -> Sequence[Tool]:
        """In the snapshot's order."""
        lists = self._access.lists
        tools = lists.get(self._view)
        if tools is None:
            tools = []
            for backend in self._access.tools_by_backend:
                tools += self.visible_of(backend)
            remember(lists, self._view, tools, MAX_LISTS)
        return tools

    def visible_of(self, backend: str) -> Sequence[Tool]:
        tools = self._access.tools_by_backend.get(backend)
        return self._section(backend).visible_among(backend, tools) if tools else ()

    def rules(self) -> dict[Hashable, Rule]:
        """The rules that name the caller, by a key that is equal wherever a rule has the same effect."""
        return {(rule.policy.SerializeToString(), read): rule for rule, read in self._view.rules}

    def conditions(self, backends: Iterable[str]) -> dict[str, Hashable]:
        """By listed name, what the call of a visible tool must still meet, where there is anything."""
        found: dict[str, Hashable] = {}
        for backend in backends:
            if any(rule.on_args or rule.scopes for rule in self._section(backend).rules):
                for tool in self.visible_of(backend):
                    if not (ruling := self.ruling(tool)).final:
                        sides = ruling.denies, ruling.allows
                        found[tool.listed] = tuple(
                            frozenset((r.policy.when, r.scopes) for r in s) for s in sides
                        )
        return found

    def pinned(self) -> Sequence[Tool]:
        view, access = self._view, self._access
        if view.pinned is None:
            tools = {tool.listed: tool for name in view.pins for tool in access.toolset(name)}
            view.pinned = [tool for tool in tools.values() if self.sees(tool)]
        return view.pinned

    def ruling_on(self, target: Target) -> Ruling:
        return self._section(target.backend).rule_on(target)

    def sees_prompt(self, backend: str, name: str) -> bool:
        return self.ruling_on(Target(PROMPT, backend, name)).visible

    def sees_resource(self, backend: str, uri: str) -> bool:
        return self.ruling_on(Target(RESOURCE, backend, uri)).visible

    def decide_prompt(self, backend: str, name: str, arguments: Mapping[str, Any] | None = None) -> Decision:
        return self.ruling_on(Target(PROMPT, backend, name)).decide(self._caller, arguments)

    def decide_resource(self, backend: str, uri: str) -> Decision:
        return self.ruling_on(Target(RESOURCE, backend, uri)).decide(self._caller, None)

    def reaches(self, backend: str) -> bool:
        """Whether the caller might use anything of it. If not, it must seem not to exist."""
        if self.visible_of(backend):
            return True
        rules = self._section(backend).rules
        # Resources are never known in advance, and tools are not until the backend was discovered.
        kinds = (PROMPT, RESOURCE) if backend in self._access.tools_by_backend else KINDS
        return any(may_allow(rules, kind, backend, self._caller) for kind in kinds)

    def _section(self, backend: str) -> _Section:
        section = self._sections.get(backend)
        if section is None:
            section = self._sections[backend] = self._access.section(self._view, backend, self._caller)
        return section


class Access:
    """With `previous`, compiled policies and rulings that still hold are carried over."""

    def __init__(self, snapshot: Snapshot, previous: "Access | None" = None) -> None:
        self.snapshot = snapshot
        self.lists: dict[_View, list[Tool]] = {}
        self._rights: dict[Caller, Rights] = {}
        self._views: dict[Hashable, _View] = {}
        self._named: dict[tuple[str, ...], tuple[list[Rule], tuple[str, ...], _View | None]] = {}
        self._toolsets: dict[str, tuple[Patterns, Patterns]] = {}
        self._members: dict[str, list[Tool]] = {}
        self._rules: dict[str, Rule] = {}
        self._shared: dict[Hashable, _Section] = {}
        self._earlier_shared: dict[Hashable, _Section] = {}
        self._rulings = 0
        self._earlier_tools: Mapping[str, Shelf] = {}
        if previous is None:
            return
        before = previous.snapshot
        self._rules = {n: r for n, r in previous._rules.items() if snapshot.policies.get(n) is r.policy}
        self._earlier_tools = vars(previous).get("tools_by_backend", previous._earlier_tools)
        if before.tools is snapshot.tools and "tools_by_backend" in vars(previous):
            self.tools_by_backend = previous.tools_by_backend
        self._earlier_shared, self._rulings = previous._shared or previous._earlier_shared, previous._rulings
        same_subjects = before.policies is snapshot.policies and before.toolsets is snapshot.toolsets
        if same_subjects and "_subjects" in vars(previous):
            self._subjects = previous._subjects

    def preparing(self) -> Iterator[None]:
        """Indexes new catalogs in short steps, which the first list would do in one long one."""
        for side, loose in (("allow", False), ("deny", True)):
            texts = (text for policy in self.snapshot.policies.values() for text in getattr(policy, side))
            if any(text != "*" and not text.endswith("__*") for text in texts):
                for shelf in self.tools_by_backend.values():
                    yield from shelf.indexing(loose)

    def rights(self, caller: Caller) -> Rights:
        rights = self._rights.get(caller)
        if rights is None:
            facts = caller_facts(caller)
            view = self._view_of(caller, facts)
            rights = view.rights or Rights(self, view, facts)
            if not any(rule.personal_calls for rule, _ in view.rules):
                view.rights = rights
            remember(self._rights, caller, rights, MAX_CALLERS)
        return rights

    def in_toolset(self, name: str, tool: Tool) -> bool:
        if name not in self._toolsets:
            if (toolset := self.snapshot.toolsets.get(name)) is None:
                return False
            self._toolsets[name] = Patterns(toolset.tools), Patterns(toolset.exclude, loose=True)
        (chosen, left_out), target = self._toolsets[name], Target.of(tool)
        if tool.connects:
            return any(pattern.touches(tool.backend) for pattern in chosen.all) and not left_out.match(target)
        return bool(chosen.match(target)) and not left_out.match(target)

    def toolset(self, name: str) -> Sequence[Tool]:
        """Its tools, whoever may see them."""
        if name not in self._members:
            chosen = Patterns(self.snapshot.toolsets[name].tools)
            backends = (tools for b, tools in self.tools_by_backend.items() if chosen.touching(TOOL, b))
            self._members[name] = [
                tool for tools in backends for tool in tools if self.in_toolset(name, tool)
            ]
        return self._members[name]

    @cached_property
    def tools_by_backend(self) -> Mapping[str, Shelf]:
        """A backend whose tools did not change keeps its shelf, so sections can tell by identity."""
        grouped: defaultdict[str, Shelf] = defaultdict(Shelf)
        for tool in self.snapshot.tools.values():
            grouped[tool.backend].append(tool)
        for backend, tools in grouped.items():
            earlier = self._earlier_tools.get(backend, ())
            if len(earlier) == len(tools) and all(map(operator.is_, earlier, tools)):
                grouped[backend] = self._earlier_tools[backend]
        self._earlier_tools = {}
        return dict(grouped)

    def rule(self, name: str) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule(self.snapshot.policies[name])
        return self._rules[name]

    def section(self, view: _View, backend: str, caller: Mapping[str, Any]) -> _Section:
        rules = tuple(pair for pair in view.rules if pair[0].touches(backend))
        key = backend, rules
        if key in self._shared:
            return self._shared[key]
        section = self._earlier_shared.get(key) or _Section(tuple(rule for rule, _ in rules), caller)
        return remember(self._shared, key, section, MAX_RULINGS)

    def make_room(self) -> None:
        """Counts one more remembered ruling."""
        self._rulings += 1
        if self._rulings > MAX_RULINGS:
            self._rulings = 0
            for section in (*self._shared.values(), *self._earlier_shared.values()):
                section.rulings.clear()

    @cached_property
    def _subjects(self) -> dict[str, tuple[list[str], list[str]]]:
        """A subject -> the policies that name it, and the toolsets pinned for it."""
        index: dict[str, tuple[list[str], list[str]]] = {}
        for name, policy in self.snapshot.policies.items():
            for subject in policy.subjects:
                index.setdefault(subject, ([], []))[0].append(name)
        for name, toolset in self.snapshot.toolsets.items():
            for subject in toolset.pinned_for:
                index.setdefault(subject, ([], []))[1].append(name)
        return index

    def _rules_and_pins(self, subjects: tuple[str, ...]) -> tuple[list[Rule], tuple[str, ...]]:
        """An allow or a pin for `anonymous` holds for everyone. A deny for it holds for it alone."""
        own = {name for subject in subjects for name in self._subjects[subject][0]}
        public, everyones = self._subjects.get("anonymous", ((), ()))
        rules = {name: self.rule(name).for_everyone for name in public} | {n: self.rule(n) for n in own}
        pins = {*everyones, *(name for subject in subjects for name in self._subjects[subject][1])}
        return [rules[name] for name in sorted(rules)], tuple(sorted(pins))

    def _view_of(self, caller: Caller, facts: Mapping[str, Any]) -> _View:
        subjects = tuple(filter(self._subjects.__contains__, caller.subjects()))
        known = None if caller.groups_fault else self._named.get(subjects)
        rules, pins, view = known or (*self._rules_and_pins(subjects), None)
        if caller.groups_fault:
            rules = [*rules, self._unknown_groups]
        if view is None:
            pairs = tuple((rule, read) for rule in rules if (read := rule.reading(facts)) is not None)
            view = self._views.get((pairs, pins)) or remember(
                self._views, (pairs, pins), _View(pairs, pins), MAX_VIEWS
            )
            personal = any(rule.personal for rule in rules)
            if not caller.groups_fault:
                remember(self._named, subjects, (rules, pins, None if personal else view), MAX_VIEWS)
        return view

    @cached_property
    def _unknown_groups(self) -> Rule:
        """Denies the tools of each editor's rule that a caller could escape, their groups being unknown."""
        policy = Policy(name="unknown-groups")
        for _, rule in resources(self.snapshot):
            if rule.metadata.delegated and restricts_group(rule):
                policy.deny.extend(
                    [*rule.allow, *rule.deny] if isinstance(rule, Policy) else rule.tools or "*"
                )
        return Rule(policy)
