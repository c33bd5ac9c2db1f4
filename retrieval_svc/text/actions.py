"""The four things that APIs do, and the verbs by which they and their users say each."""

from retrieval_svc.text.analysis import stem

READ, CREATE, UPDATE, DELETE = 1, 2, 4, 8

_VERBS = {
    READ: "get list describe retrieve fetch read show view display find search query lookup return check see",
    CREATE: "create add make new put post register generate insert allocate provision",
    UPDATE: "update modify change edit set put patch configure rename replace alter",
    DELETE: "delete remove destroy erase drop purge deregister unregister release terminate clear",
}
_STEMS = {action: set(map(stem, verbs.split())) for action, verbs in _VERBS.items()}
_ACTIONS = {
    verb: sum(action for action, verbs in _STEMS.items() if verb in verbs)
    for verb in set[str]().union(*_STEMS.values())
}


def actions_of(word: str) -> int:
    """One bit for each action that a lower-case word may mean."""
    return _ACTIONS.get(stem(word), 0)
