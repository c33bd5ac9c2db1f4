"""Adds words to a query: those of an admin's rules, and those that the catalog gives its ids and short forms."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from retrieval_svc.chains.profile import read_profile
from retrieval_svc.rewrite.extracted import Addition, Extracted
from retrieval_svc.rewrite.lexicon import Lexicon, Reading, read_tool
from retrieval_svc.rewrite.rules import RuleSet
from toolway.catalog import Catalog, Tool
from toolway.v1.knowledge_pb2 import RewriteRule

# More would drown the query's own words.
MAX_ADDITIONS = 12


def _everything(_name: str) -> bool:
    return True


class Rewriter:
    def __init__(
        self,
        tools: Sequence[Tool],
        catalogs: Mapping[str, Catalog],
        rules: Iterable[RewriteRule] = (),
        previous: "Rewriter | None" = None,
    ) -> None:
        """With `previous`, only the tools that changed are read again."""
        known = previous._readings if previous else {}
        self._readings: dict[str, Reading] = {}
        for tool in tools:
            reading = known.get(tool.listed)
            unchanged = reading and reading.profile.tool == tool
            self._readings[tool.listed] = reading if reading and unchanged else read_tool(read_profile(tool))
        self.extracted = Extracted(Lexicon(list(self._readings.values()), catalogs))
        self._rules = RuleSet(rules)

    def additions(self, query: str, sees: Callable[[str], bool] = _everything) -> list[Addition]:
        ruled = [
            Addition(rule.pattern, rule.words, f'the rule "{rule.name}"')
            for rule in self._rules.matching(query)
        ]
        return [*ruled, *self.extracted.additions(query, sees)][:MAX_ADDITIONS]

    def expand(self, query: str, sees: Callable[[str], bool] = _everything) -> str:
        """The words to add. What is extracted comes only from tools that the caller sees."""
        return " ".join(dict.fromkeys(addition.words for addition in self.additions(query, sees)))
