"""Finds the tokens in a URL. Hosted servers take them in the query, or as a segment of the path.

Nothing marks such a segment, so each one counts that does not read as a few short words or a version.
"""

import re
from collections.abc import Iterable

HIDDEN = "[hidden]"
# Looking for anything shorter in a text would blot out unrelated words.
MIN_TOKEN_CHARACTERS = 6

_WORD = r"([A-Z]?[a-z]{1,13}[0-9]?|v?[0-9]{1,4}((alpha|beta)[0-9]?)?)"
_WORDS = re.compile(rf"\.?({_WORD}([-_.]{_WORD}){{0,3}})?")
_SECRET_WORD = re.compile(r"(secret|key|token|^[a-z]k)[-_]|[-_](secret|key|token)|secret", re.IGNORECASE)
_PARTS = re.compile(r"(?P<scheme>[^/]*//)?([^/?]*@)?(?P<host>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)", re.S)


def shown(url: str) -> str:
    """For a message: without the user and the query, and with the tokens in the path hidden."""
    parts = _parts(url)
    path = "/".join(HIDDEN if _is_token(segment) else segment for segment in parts["path"].split("/"))
    return parts["scheme"] + parts["host"] + path


def tokens_in(urls: Iterable[str]) -> list[str]:
    """The longest first, as they are to be replaced."""
    found: set[str] = set()
    for parts in map(_parts, urls):
        found.update(filter(_is_token, parts["path"].split("/")))
        for pair in parts["query"].split("&"):
            name, _, value = pair.rpartition("=")
            if _is_token(value) or _SECRET_WORD.search(f"{name}_"):
                found.add(value)
    return sorted((token for token in found if len(token) >= MIN_TOKEN_CHARACTERS), key=len, reverse=True)


def without_tokens(text: str, urls: Iterable[str]) -> str:
    for token in tokens_in(urls):
        text = text.replace(token, HIDDEN)
    return text


def _parts(url: str) -> dict[str, str]:
    """Takes any text, since a URL that is malformed is shown too."""
    match = _PARTS.fullmatch(url)
    assert match
    return match.groupdict("")


def _is_token(text: str) -> bool:
    return not _WORDS.fullmatch(text) or bool(_SECRET_WORD.search(text))
