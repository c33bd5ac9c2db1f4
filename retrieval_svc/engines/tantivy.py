"""The embedded lexical engine. It lives in memory, since it is built faster than a catalog is sent."""

from collections.abc import Collection, Sequence
from typing import cast

from tantivy import Document, Index, Occur, Query, SchemaBuilder

from retrieval_svc.engines import REST_BOOST, Filter

# The writer's buffer. It exists only during a write.
WRITER_BYTES = 64 << 20
# Hits past the limit, to see where a tie for the last place ends. Few ties take a second, deeper search.
SPARE_HITS = 16


class TantivyEngine:
    def __init__(self) -> None:
        builder = SchemaBuilder()
        builder.add_integer_field("id", indexed=True, fast=True)
        builder.add_text_field("backend", tokenizer_name="raw", index_option="basic")
        for field in ("headline", "rest"):
            builder.add_text_field(field, tokenizer_name="whitespace", index_option="freq")
        self._schema = builder.build()
        self._index = Index(self._schema)
        self._index.config_reader("manual")
        self._ids: set[int] = set()

    def ids(self) -> set[int]:
        return set(self._ids)

    def add(self, ids: Sequence[int], backends: Sequence[str], texts: Sequence[tuple[str, str]]) -> None:
        with self._index.writer(WRITER_BYTES, 1) as writer:
            for id, backend, (headline, rest) in zip(ids, backends, texts, strict=True):
                document = Document(backend=backend, headline=headline, rest=rest)
                document.add_integer("id", id)
                writer.add_document(document)
        self._index.reload()
        self._ids.update(ids)

    def remove(self, ids: Collection[int]) -> None:
        with self._index.writer(WRITER_BYTES, 1) as writer:
            writer.delete_documents_by_query(Query.term_set_query(self._schema, "id", list(ids)))
        self._index.reload()
        self._ids.difference_update(ids)

    def search(self, terms: Sequence[str], limit: int, within: Filter | None) -> list[int]:
        clauses = []
        for term in terms:
            rest = Query.boost_query(Query.term_query(self._schema, "rest", term, "freq"), REST_BOOST)
            clauses += [Query.term_query(self._schema, "headline", term, "freq"), rest]
        query = _any_of(clauses)
        if within:
            if self not in within.compiled:
                backends = Query.term_set_query(self._schema, "backend", within.backends)
                ids = Query.term_set_query(self._schema, "id", within.ids)
                within.compiled[self] = Query.const_score_query(_any_of([backends, ids]), 0)
            query = query.and_must_match(within.compiled[self])
        # Tantivy breaks ties by the order of writing, which differs between replicas. Ids do not.
        searcher, depth = self._index.searcher(), limit + SPARE_HITS
        hits = searcher.search(query, depth, count=False).hits
        while len(hits) == depth and hits[-1][0] == hits[limit - 1][0]:
            depth *= 4
            hits = searcher.search(query, depth, count=False).hits
        found = cast(list[int], searcher.fast_field_values("id", [address for _, address in hits]))
        return [id for _, id in sorted(zip([-score for score, _ in hits], found, strict=True))[:limit]]

    def close(self) -> None:
        pass


def _any_of(queries: Sequence[Query]) -> Query:
    return Query.boolean_query([(Occur.Should, query) for query in queries])
