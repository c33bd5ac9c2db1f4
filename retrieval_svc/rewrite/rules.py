"""An admin's rewrite rules. All their patterns run together in RE2, in time linear in the query."""

import logging
from collections.abc import Iterable

import re2

from toolway.v1.knowledge_pb2 import RewriteRule

logger = logging.getLogger(__name__)

# Each automaton has its own memory budget, which a few hundred ordinary patterns stay well inside.
RULES_PER_SET = 256
SET_MEMORY = 64 << 20


def _options() -> re2.Options:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = SET_MEMORY
    return options


def compiles(pattern: str) -> bool:
    try:
        re2.compile(pattern, _options())
    except re2.error:
        return False
    return True


def matched(rule: RewriteRule, query: str) -> str:
    """The first part of the query that the rule matches."""
    match = re2.search(rule.pattern, query, _options())
    return str(match[0]) if match else ""


def _automata(rules: list[RewriteRule]) -> list[tuple[re2.Set, list[RewriteRule]]]:
    """As few as there is memory for: patterns that each compile may still be too large together."""
    if len(rules) <= RULES_PER_SET:
        patterns = re2.Set.SearchSet(_options())
        try:
            for rule in rules:
                patterns.Add(rule.pattern)
            patterns.Compile()
            return [(patterns, rules)]
        except re2.error:
            if len(rules) == 1:
                logger.warning("The pattern of the rewrite rule %s is too large to use.", rules[0].name)
                return []
    return _automata(rules[: len(rules) // 2]) + _automata(rules[len(rules) // 2 :])


class RuleSet:
    def __init__(self, rules: Iterable[RewriteRule]) -> None:
        self.rules = sorted(rules, key=lambda rule: rule.name)
        self._sets = _automata(self.rules) if self.rules else []

    def matching(self, query: str) -> list[RewriteRule]:
        return [rules[at] for patterns, rules in self._sets for at in sorted(patterns.Match(query) or ())]
