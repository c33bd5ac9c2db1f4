"""Regular expressions in the form that JavaScript clients can compile.

Ajv and LangChain.js compile a schema's patterns with the `u` flag, and fail the tool on the first error.
That flag refuses much that every other engine takes, such as a needless backslash.
"""

import re

import regress

_ESCAPE = r"\\(?:[pPu]\{[^{}]*\}|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\d+(?:,\d*)?\}}|\(\?P<\w+>|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
# Inline flags came only with ES2025. Engines disagree on the meaning of POSIX classes and of `{,3}`.
_UNPORTABLE = re.compile(r"(?<!\\)(?:\(\?[ims-]+:|\[:\^?[a-z]+:\]|\{,\d+\})")
_SPELLINGS = {r"\A": "^", r"\z": "$", r"\Z": "$", "{": r"\{", "}": r"\}", "]": r"\]"}
_SHORTHANDS = {r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"}
# The characters before which the `u` flag allows a backslash.
_SYNTAX = r"^$\.*+?()[]{}|/"


def for_javascript(pattern: str) -> str | None:
    """The pattern, or another spelling with the same meaning, or None if JavaScript takes neither."""
    if _UNPORTABLE.search(pattern):
        return None
    if _compiles(pattern):
        return pattern
    mended = _TOKEN.sub(lambda token: _mended(token[0]), pattern)
    return mended if _compiles(mended) else None


def _compiles(pattern: str) -> bool:
    try:
        regress.Regex(pattern, "u")
    except (regress.RegressError, UnicodeError):
        return False
    return True


def _mended(token: str) -> str:
    if token.startswith("(?P<"):
        return "("
    if token[0] == "[" and len(token) > 1:
        return f"[{_mended_class(token[1:-1])}]"
    return token[1] if _is_needless_escape(token) else _SPELLINGS.get(token, token)


def _mended_class(content: str) -> str:
    tokens = _CLASS_TOKEN.findall(content)
    for at, token in enumerate(tokens):
        if token == "-" and not _SHORTHANDS.isdisjoint(tokens[max(at - 1, 0) : at + 2]):
            tokens[at] = r"\-"
        elif token in (r"\&", r"\~"):
            # Some engines read two of these in a row as an operation on sets.
            tokens[at] = rf"\x{ord(token[1]):x}"
        elif token != r"\-" and _is_needless_escape(token):
            tokens[at] = token[1]
    return "".join(tokens)


def _is_needless_escape(token: str) -> bool:
    is_escape = len(token) == 2 and token[0] == "\\"
    return is_escape and token[1] not in _SYNTAX and not (token[1].isascii() and token[1].isalnum())
