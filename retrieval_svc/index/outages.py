"""Which of search's parts are down. Searches skip those, and only the indexer tries them again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

LEXICAL = "the lexical index"
DENSE = "the vector index"
MODEL = "the embedding model"


class Outages(dict[str, str]):
    """Each part that is down, with the cause. The cause is for admins: it may name hosts and paths."""

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Swallows an error, and marks the part as down."""
        try:
            yield
        except Exception as error:
            cause = str(error) or type(error).__name__
            if part not in self:
                log.warning("Search goes on without %s: %s", part, cause)
            self[part] = cause

    def mend(self, part: str) -> None:
        if self.pop(part, None):
            log.info("Search uses %s again", part)
