"""Words that rewriting adds to a query."""

import msgspec


class Addition(msgspec.Struct, frozen=True):
    # The part of the query that it is for. In a listing of rules, it is the pattern.
    token: str
    words: str
    origin: str = ""
    # The words count for this backend's tools alone. If it is empty, they count for every tool.
    backend: str = ""
