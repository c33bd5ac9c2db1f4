"""How the policies that name a caller decide on one tool, prompt or resource."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from toolway.numbers import decode
from toolway.policy.conditions import Condition, target_facts
from toolway.policy.patterns import KINDS, Patterns, Target
from toolway.v1.access_pb2 import Policy


@dataclass(frozen=True, slots=True)
class Decision:
    allowed: bool
    # The deciding policy. Empty if none applies.
    policy: str
    # For the caller, if the tool is visible. A hidden one must answer as a missing one does.
    reason: str
    # If set, a token with these scopes would be allowed: answer 403 with `insufficient_scope`.
    scopes: tuple[str, ...] = ()


NO_POLICY = Decision(False, "", "No policy allows it.")


class Rule:
    """A policy, compiled."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.name, self.scopes = policy, policy.name, tuple(policy.scopes)
        self.allow, self.deny = Patterns(policy.allow), Patterns(policy.deny, loose=True)
        self.denied_built_ins = frozenset(policy.built_ins.deny)
        self.denies = bool(policy.deny or self.denied_built_ins)
        self.condition = Condition(policy.when) if policy.when else None
        self.on_args = self.condition is not None and self.condition.on_args
        self.allowed = Decision(True, self.name, f"The policy {self.name} allows it.")
        # What callers see under it differs among them.
        self.personal = self.condition is not None and self.condition.on_caller and not self.on_args
        # What callers who see the same may call under it differs among them.
        self.personal_calls = bool(self.scopes or (self.condition and self.condition.on_caller))
        self._touches: dict[str, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule, (self.policy,)

    @cached_property
    def for_everyone(self) -> "Rule":
        """Its allow alone."""
        if not self.denies:
            return self
        policy = Policy()
        policy.CopyFrom(self.policy)
        policy.ClearField("deny")
        policy.ClearField("built_ins")
        return Rule(policy)

    def touches(self, backend: str) -> bool:
        if backend not in self._touches:
            patterns = (*self.allow.all, *self.deny.all)
            self._touches[backend] = any(pattern.touches(backend) for pattern in patterns)
        return self._touches[backend]

    def reading(self, caller: Mapping[str, Any]) -> str | None:
        """Equal for callers who see the same under this rule. None if it has no effect on this one."""
        if self.condition is None or self.on_args:
            return ""
        if self.condition.on_tool:
            return repr(self.condition.reads_of("caller", caller)) if self.personal else ""
        outcome = self.condition.evaluate({"caller": caller})
        if outcome is True:
            return ""
        return None if outcome is False or not self.denies else outcome

    def outcome_at(self, backend: str, caller: Mapping[str, Any]) -> bool | str | None:
        """Of its condition, for everything of the backend. None if that depends on more."""
        if self.condition is None:
            return True
        if not self.condition.on_backend_alone:
            return None
        return self.condition.evaluate({"caller": caller, "tool": {"backend": backend}})

    def denied(self, outcome: bool | str) -> Decision:
        return self._refusal(f"The policy {self.name} denies it", outcome)

    def unmet(self, outcome: bool | str) -> Decision:
        return self._refusal(f"The policy {self.name} allows it only", outcome)

    def lacking(self, held: Iterable[str]) -> Decision:
        reason = f"The policy {self.name} allows it only with the scopes: {' '.join(self.scopes)}."
        # A client asks for just what the challenge names, so it would lose any scope left out.
        return Decision(False, self.name, reason, tuple(sorted({*self.scopes, *held} - {"offline_access"})))

    def _refusal(self, verdict: str, outcome: bool | str) -> Decision:
        reason = f"{verdict} when {self.policy.when.strip()}." if self.condition else f"{verdict}."
        if isinstance(outcome, str):
            reason += f" That condition failed: {outcome}."
        return Decision(False, self.name, self.policy.message or reason)


@dataclass(frozen=True, slots=True)
class Ruling:
    """All that can be settled before the arguments are known."""

    target: Target
    visible: bool
    # The answer, unless one of the rules below changes it.
    decision: Decision
    # Rules that only the call can settle, by its arguments or its token's scopes.
    denies: tuple[Rule, ...] = ()
    allows: tuple[Rule, ...] = ()
    final: bool = True
    needs_arguments: bool = False

    def is_heavy(self, arguments: Mapping[str, Any]) -> bool:
        return any(
            rule.condition and rule.condition.is_heavy(arguments) for rule in (*self.denies, *self.allows)
        )

    def decide_unbounded(self, caller: Mapping[str, Any], arguments: bytes) -> Decision:
        """For a process that can be stopped. `arguments` are the canonical ones, as JSON."""
        return self.decide(caller, decode(arguments), bounded=False)

    def decide(
        self, caller: Mapping[str, Any], arguments: Mapping[str, Any] | None, *, bounded: bool = True
    ) -> Decision:
        if self.final:
            return self.decision
        facts = {"caller": caller, "tool": target_facts(self.target), "args": arguments or {}}
        tool = self.target.tool
        for rule in self.denies:
            if (
                rule.condition
                and (outcome := rule.condition.evaluate(facts, tool, bounded=bounded)) is not False
            ):
                return rule.denied(outcome)
        refusals = []
        for rule in self.allows:
            condition = rule.condition if rule.on_args else None
            outcome = condition.evaluate(facts, tool, bounded=bounded) if condition else True
            if outcome is not True:
                refusals.append(rule.unmet(outcome))
            elif all(scope in caller["scopes"] for scope in rule.scopes):
                return rule.allowed
            else:
                refusals.insert(0, rule.lacking(caller["scopes"]))
        return refusals[0] if refusals else self.decision


def rule_on(target: Target, rules: Iterable[Rule], caller: Mapping[str, Any]) -> Ruling:
    """A deny beats any allow. A condition that fails never allows, and always denies."""
    denies: list[Rule] = []
    allows: list[Rule] = []
    decision = NO_POLICY
    for rule in rules:
        denied = rule.deny.match(target)
        if not denied and (decision.allowed or not rule.allow.match(target)):
            continue
        if rule.on_args:
            (denies if denied else allows).append(rule)
            if denied and rule.allow.match(target):
                allows.append(rule)
            continue
        outcome: bool | str = True
        if rule.condition:
            outcome = rule.condition.evaluate({"caller": caller, "tool": target_facts(target)})
        if denied:
            if outcome is not False:
                return Ruling(target, False, rule.denied(outcome))
        elif outcome is not True:
            decision = rule.unmet(outcome)
        elif rule.scopes:
            allows.append(rule)
        else:
            decision = rule.allowed
    if decision.allowed:
        allows = []
    elif not allows:
        return Ruling(target, False, decision)
    open_rules = (*denies, *allows)
    needs_arguments = any(rule.on_args for rule in open_rules)
    return Ruling(target, True, decision, tuple(denies), tuple(allows), not open_rules, needs_arguments)


def may_allow(rules: Iterable[Rule], kind: str, backend: str, caller: Mapping[str, Any]) -> Rule | None:
    """A rule that could allow something of this kind, where the names are not known in advance."""
    found = None
    for rule in rules:
        outcome = rule.outcome_at(backend, caller)
        if outcome not in (None, False) and rule.deny.cover(kind, backend):
            return None
        if outcome in (None, True) and rule.allow.touching(kind, backend):
            found = found or rule
    return found


def rule_on_connecting(target: Target, rules: Sequence[Rule], caller: Mapping[str, Any]) -> Ruling:
    """Whoever might use a backend may connect an account, unless a plain deny names that tool."""
    for rule in rules:
        if rule.deny.match(target) and (outcome := rule.outcome_at(target.backend, caller)):
            return Ruling(target, False, rule.denied(outcome))
    allowing = next(filter(None, (may_allow(rules, kind, target.backend, caller) for kind in KINDS)), None)
    return Ruling(target, True, allowing.allowed) if allowing else Ruling(target, False, NO_POLICY)
