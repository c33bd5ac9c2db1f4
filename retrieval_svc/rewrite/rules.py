"""An admin's rewrite rules. All their patterns run as one RE2 automaton, in time linear in the query."""

from collections.abc import Iterable

import re2

from toolway.v1.knowledge_pb2 import RewriteRule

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


class RuleSet:
    def __init__(self, rules: Iterable[RewriteRule]) -> None:
        ordered = sorted(rules, key=lambda rule: rule.name)
        self._sets = []
        for start in range(0, len(ordered), RULES_PER_SET):
            members = ordered[start : start + RULES_PER_SET]
            patterns = re2.Set.SearchSet(_options())
            for rule in members:
                patterns.Add(rule.pattern)
            patterns.Compile()
            self._sets.append((patterns, members))

    def matching(self, query: str) -> list[RewriteRule]:
        return [members[at] for patterns, members in self._sets for at in sorted(patterns.Match(query) or ())]
