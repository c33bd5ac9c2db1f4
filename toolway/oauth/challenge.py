"""The `Bearer` challenge of a `WWW-Authenticate` header (RFC 6750)."""

import re
from collections.abc import Iterable, Mapping

# Bounds a link and the message that holds it, whatever a server asks for.
MAX_SCOPE_CHARACTERS = 2000

_PART = re.compile(r'([\w-]++)(?:\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"?|([^\s,]*+)))?')
_SCOPE = re.compile(r"[!#-\[\]-~]+")


def bearer_challenge(headers: Mapping[str, str]) -> dict[str, str]:
    """Its parameters by their lower-case names. Other schemes' parameters are left out."""
    text = ", ".join(value for name, value in headers.items() if name.lower() == "www-authenticate")
    found, scheme = {}, ""
    for part in _PART.finditer(text):
        name, quoted, bare = part.groups()
        if quoted is None and bare is None:
            scheme = name.lower()
        elif scheme == "bearer":
            found[name.lower()] = bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    return found


def scopes_among(names: Iterable[object]) -> list[str]:
    """The well-formed scopes among what a server sent, each once, as far as they fit the limit."""
    kept: dict[str, None] = {}
    room = MAX_SCOPE_CHARACTERS
    for name in names:
        if isinstance(name, str) and name not in kept and len(name) < room and _SCOPE.fullmatch(name):
            kept[name] = None
            room -= len(name) + 1
    return list(kept)
