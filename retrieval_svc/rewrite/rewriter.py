"""Adds words to a query: those of an admin's rules, and the catalog's own for its ids and short forms."""

from collections.abc import Iterable, Mapping, Sequence

from retrieval_svc.chains.graph import Sees, sees_all
from retrieval_svc.chains.profile import Profile, read_profiles, same_objects
from retrieval_svc.rewrite.extracted import Extracted
from retrieval_svc.rewrite.lexicon import Lexicon, Reading, read_tool
from retrieval_svc.rewrite.rules import RuleSet, matched
from retrieval_svc.text.addition import Addition
from toolway.catalog import Catalog, Tool
from toolway.v1.knowledge_pb2 import RewriteRule

# More would drown the query's own words. The rules of each backend have as many places of their own.
MAX_ADDITIONS = 12
# Bounds the time that a query which matches very many rules takes.
MAX_MATCHED_RULES = 100


def _addition(rule: RewriteRule, token: str) -> Addition:
    origin = f"the rule {rule.name}" + (f": {rule.origin}" if rule.origin else "")
    return Addition(token, rule.words, origin, rule.backend)


class Rewriter:
    def __init__(
        self,
        tools: Sequence[Tool],
        catalogs: Mapping[str, Catalog],
        rules: Iterable[RewriteRule] = (),
        previous: "Rewriter | None" = None,
        profiles: Mapping[str, Profile] | None = None,
    ) -> None:
        """With `previous`, only the tools that changed are read again. A graph can lend its `profiles`."""
        known = previous._readings if previous else {}
        current = read_profiles(tools, profiles or {name: one.profile for name, one in known.items()})
        self._readings: dict[str, Reading] = {
            name: known[name] if name in known and known[name].profile is profile else read_tool(profile)
            for name, profile in current.items()
        }
        self._catalogs: Mapping[str, Catalog] = catalogs
        self.extracted: Extracted = (
            previous.extracted
            if previous and same_objects(self._readings, known) and same_objects(catalogs, previous._catalogs)
            else Extracted(Lexicon(list(self._readings.values()), catalogs))
        )
        self._rules = RuleSet(rules)

    def listing(self) -> list[Addition]:
        """Every rule that can be written down. The short forms of the catalog's nouns are too many."""
        return [*(_addition(rule, rule.pattern) for rule in self._rules.rules), *self.extracted.stated()]

    def additions(self, query: str, sees: Sees = sees_all) -> list[Addition]:
        """What is extracted comes only from tools that the caller sees."""
        rules = self._rules.matching(query)[:MAX_MATCHED_RULES]
        by_backend: dict[str, list[Addition]] = {}
        for one in (
            *(_addition(rule, matched(rule, query)) for rule in rules),
            *self.extracted.additions(query, sees),
        ):
            by_backend.setdefault(one.backend, []).append(one)
        return [one for some in by_backend.values() for one in some[:MAX_ADDITIONS]]
