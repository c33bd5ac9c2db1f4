"""A cache that reads as fast as a dict."""

from itertools import islice
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> V:
    """Store the value. A full cache first drops its oldest sixteenth, so that dropping is rare and brief."""
    if len(cache) >= limit:
        for old in list(islice(cache, limit // 16 + 1)):
            del cache[old]
    cache[key] = value
    return value
