"""The few things that APIs do, and which of them a tool offers or a query asks for."""

import re
from collections.abc import Sequence

from retrieval_svc.text import grammar
from retrieval_svc.text.analysis import keywords, stem
from retrieval_svc.text.thesaurus import MEANINGS

# Each is one bit, since a verb such as "put" may mean several.
READ, CREATE, UPDATE, DELETE = 1, 2, 4, 8
# A change with a verb of its own, such as "close". An API often has only an update for it.
CHANGE = 16

# A query's verb comes early, though a service's name may stand before it.
LEADING_WORDS = 3

_VERBS = {
    READ: grammar.READING | grammar.LOOKING,
    CREATE: grammar.CREATING | grammar.MAYBE_CREATING,
    UPDATE: grammar.UPDATING | {"put"},
    CHANGE: grammar.CHANGING - grammar.UPDATING - grammar.DELETING,
    DELETE: grammar.DELETING,
}
_ACTIONS = {
    stem(verb): sum(action for action, verbs in _VERBS.items() if verb in verbs)
    for verb in frozenset[str]().union(*_VERBS.values())
}
# "Can you…" and "How do I…" ask for a deed, and so are not among these.
_QUESTION = re.compile(
    r"\W*(?:wh(?:at|ich|o|ose|en|ere|y)|how(?! (?:to|do|can|could|should|would)\b)"
    r"|is|are|was|were|do|does|did|has|have|any)\b",
    re.IGNORECASE,
)


def actions_of(word: str) -> int:
    """The actions that a lower-case word may mean."""
    return _ACTIONS.get(stem(word), 0)


def is_question(text: str) -> bool:
    return bool(_QUESTION.match(text))


def actions_asked(text: str) -> int:
    """A question asks for a read. Any other text asks for what its first known verb means, or for nothing."""
    if is_question(text):
        return READ
    leading = keywords(text)[:LEADING_WORDS]
    # A verb of two words need not mean what its first does: "get rid" is no read, and "set up" no update.
    meant = MEANINGS.get(tuple(map(stem, leading[:2])), []) if len(leading) > 1 else []
    return _first(meant) or _first(leading)


def actions_offered(name: Sequence[str], summary: str) -> int:
    """What the summary's first word and the name say. A name's "post" may only repeat the HTTP method."""
    summarized = _first(keywords(summary)[:1])
    if summarized and "post" in name:
        return summarized
    # Where one says "put" and the other "update", the tool does what both may mean.
    named = _first(name)
    return summarized & named or summarized | named


def _first(words: Sequence[str]) -> int:
    """A verb that is also a noun, as in "issue_list", gives way to a plain one."""
    plain = (word for word in words if word not in grammar.MAYBE_CREATING)
    return next(filter(None, map(actions_of, [*plain, *words])), 0)
