"""Whose calls of which tools a change of approvals, guards and limits would reach."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from copy import copy

from toolway.cluster.snapshot import Snapshot
from toolway.policy.access import Access, Rights
from toolway.policy.approvals import ApprovalRule
from toolway.policy.patterns import TOOL, Patterns, Target
from toolway.policy.reports import known_callers
from toolway.v1.access_pb2 import Limit
from toolway.v1.admin_pb2 import RuleChange
from toolway.v1.oversight_pb2 import Approval, Guard

# One rule may cover every tool and every caller. A reply names this many of each, and counts the rest.
MAX_NAMES = 100

Rule = Approval | Guard | Limit


def rule_changes(before: Snapshot, after: Snapshot) -> list[RuleChange]:
    """Counts only the tools that a subject may use afterwards. Subjects who fare alike come together."""
    changed = list(_changed_rules(before, after))
    if not changed:
        return []
    named = [subject for _, *versions in changed for rule in versions if rule for subject in rule.subjects]
    access = Access(after)
    callers = {
        subject: (set(caller.subjects()), access.rights(caller))
        for subject, caller in known_callers(after, named).items()
    }
    found = []
    for name, old, new in changed:
        alike: defaultdict[Hashable, list[str]] = defaultdict(list)
        for subject, (names, rights) in callers.items():
            alike[rights.key, _names(old, names), _names(new, names)].append(subject)
        covered = _covered(old, after), _covered(new, after)
        subjects_of: defaultdict[tuple[str, frozenset[str]], list[str]] = defaultdict(list)
        for subjects in alike.values():
            names, rights = callers[subjects[0]]
            had, has = (
                _usable(rights, tools) if _names(rule, names) else frozenset()
                for rule, tools in zip((old, new), covered, strict=True)
            )
            subjects_of["added", has - had] += subjects
            subjects_of["removed", had - has] += subjects
            if old and new and _terms(old) != _terms(new):
                subjects_of["changed", had & has] += subjects
        found += [
            RuleChange(
                rule=name,
                effect=effect,
                subjects=subjects[:MAX_NAMES],
                total_subjects=len(subjects),
                tools=sorted(tools)[:MAX_NAMES],
                total_tools=len(tools),
            )
            for (effect, tools), subjects in subjects_of.items()
            if tools
        ]
    return found


def _changed_rules(before: Snapshot, after: Snapshot) -> Iterator[tuple[str, Rule | None, Rule | None]]:
    for kind in ("approvals", "guards", "limits"):
        old, new = getattr(before, kind), getattr(after, kind)
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield f"{kind}/{name}", old.get(name), new.get(name)


def _names(rule: Rule | None, subjects: set[str]) -> bool:
    return rule is not None and not (rule.subjects and subjects.isdisjoint(rule.subjects))


def _terms(rule: Rule) -> Rule:
    """What the rule asks of a call that it covers."""
    terms = copy(rule)
    for field in ("etag", "metadata", "subjects", "tools", "in_advance"):
        terms.ClearField(field)
    return terms


def _covered(rule: Rule | None, snapshot: Snapshot) -> dict[str, set[str]]:
    """The listed names of its tools, by backend."""
    if rule is None:
        return {}
    patterns = Patterns(rule.tools or ["*"], loose=True)
    approval = ApprovalRule(rule) if isinstance(rule, Approval) else None
    return {
        backend: {
            tool.listed
            for tool in catalog.tools
            if (approval.covers(tool) if approval else patterns.match(Target.of(tool)))
        }
        for backend, catalog in snapshot.catalogs.items()
        if patterns.touching(TOOL, backend)
    }


def _usable(rights: Rights, covered: dict[str, set[str]]) -> frozenset[str]:
    visible = (tool for backend in covered for tool in rights.visible_of(backend))
    return frozenset(tool.listed for tool in visible if tool.listed in covered[tool.backend])
