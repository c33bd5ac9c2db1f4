"""Tells in one pass over encoded JSON which of many patterns might match something in it.

Each pattern is widened so that it also matches its text as JSON spells it, at any depth of JSON within
strings. The widened patterns are compiled by Hyperscan. The sieve may name a pattern in vain, but misses
none. RE2 would build its automaton as it reads, and with hundreds of patterns every new text would be slow.

Widening for `\\uXXXX` would make the database many times larger. So a payload that has such escapes gets
a second pass, in which they are written out.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import re2

from toolway.guards.detectors import re2_options

# Counting is what makes a database large and slow. A repeat with a higher bound is treated as having none.
MAX_COUNTED = 16

_PIECE = re.compile(
    r"""(?P<quoted>\\Q.*?(?:\\E|\Z))
    | (?P<repeat>\{(?P<least>\d+)(?:,(?P<most>\d*))?\})
    | (?P<syntax>\((?:\?P?<\w+>|\?[imsU-]*[:)])?|[)|*+?])
    | (?P<anchor>[$^]|\\[bBAz])
    | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\] | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\?.""",
    re.VERBOSE | re.DOTALL,
)
_OPENINGS = re.compile(r"(?:\((?:\?[imsU-]*[:)])?)*")
_LETTER_OF = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", '"': '"', "/": "/"}
_UNICODE_ESCAPE = r"\\u[0-9a-fA-F]{4}"
_UNICODE_ESCAPES = re.compile(rb"\\(?<!\\\\)\\*+u[0-9a-fA-F]{4}(?:\\++u[0-9a-fA-F]{4})*")
_BACKSLASHES, _PART_OF_AN_ESCAPE = re.compile(rb"\\+"), re.compile(rb"[\\0-9A-Za-z]")


class Uncompilable(Exception):
    """Hyperscan refuses a pattern, which is too large or matches any text."""


class _Database:
    """Hyperscan is imported only here, since a process without guards would pay for it at each start."""

    def __init__(self, expressions: Sequence[str]) -> None:
        import hyperscan

        self.compiled = hyperscan.Database()
        flags = hyperscan.HS_FLAG_SINGLEMATCH | hyperscan.HS_FLAG_UTF8
        try:
            self.compiled.compile(
                [*map(str.encode, expressions)], ids=[*range(len(expressions))], flags=flags
            )
        except hyperscan.error as error:
            raise Uncompilable(str(error)) from None

    def __getstate__(self) -> bytes:
        import hyperscan

        return bytes(hyperscan.dumpb(self.compiled))

    def __setstate__(self, state: bytes) -> None:
        import hyperscan

        self.compiled = hyperscan.loadb(state, hyperscan.HS_MODE_BLOCK)
        self.compiled.scratch = hyperscan.Scratch(self.compiled)


@functools.cache
def _shared(patterns: tuple[str, ...]) -> _Database:
    return _Database([*map(widened, patterns)])


class Sieve:
    """It reads UTF-8. Sieves may share a database, so all of them must be run by one thread."""

    def __init__(self, patterns: Sequence[str], shared: tuple[str, ...] = ()) -> None:
        """`patterns` are RE2's. Those that are `shared` come first, and a process compiles them only once."""
        self._escape = len(shared) + len(patterns)
        self._databases = [(len(shared), _Database([*map(widened, patterns), _UNICODE_ESCAPE]))]
        if shared:
            self._databases.append((0, _shared(shared)))

    def hits(self, text: bytes) -> list[int]:
        """The places of the patterns that might match, and one place more if the text has a `\\uXXXX`.

        It is empty for a payload that is clean, and runs at native speed whatever it meets.
        """
        places: list[int] = []
        # So a pattern can ask for the character before a word, which is cheaper than `\b`.
        text = b" " + text
        for first, database in self._databases:
            database.compiled.scan(text, _note_hit, 0, (first, places))
        return places

    def may_match(self, json: bytes) -> bool:
        places = self.hits(json)
        return bool(
            self.hits(_UNICODE_ESCAPES.sub(_written_out, json)) if places == [self._escape] else places
        )


def _note_hit(place: int, start: int, end: int, flags: int, context: Any) -> None:
    first, places = context
    places.append(first + place)


def _written_out(escapes: re.Match[bytes]) -> bytes:
    """Escapes that may be part of a deeper level's escapes are left, and so count as a hit."""
    units = bytes.fromhex(escapes[0].translate(None, b"\\u").decode())
    text = units.decode("utf-16-be", "replace").encode()
    # Each level doubles an escape's backslashes. Any other number has a real backslash among them.
    is_plain = all(len(run).bit_count() == 1 for run in set(_BACKSLASHES.findall(escapes[0])))
    return text if is_plain and not _PART_OF_AN_ESCAPE.search(text) else escapes[0]


def widened(pattern: str) -> str:
    return _PIECE.sub(_widened_piece, pattern)


def _widened_piece(piece: re.Match[str]) -> str:
    match piece.lastgroup:
        case "quoted":
            return "".join(_widened_atom(re2.escape(sign)) for sign in piece[0][2:].removesuffix(r"\E"))
        case "repeat" if int(piece["most"] or piece["least"]) > MAX_COUNTED:
            return f"{{{min(int(piece['least']), MAX_COUNTED)},}}"
        case "repeat":
            return piece[0]
        case "syntax":
            # Neither a group's name nor the flag `U` changes whether a pattern matches.
            return "(" if "<" in piece[0] else piece[0].replace("U", "").replace("(?)", "")
        case "anchor":
            return _widened_anchor(piece)
        case _:
            return _widened_atom(piece[0])


def _widened_anchor(anchor: re.Match[str]) -> str:
    """In JSON a text starts and ends at a quote, and a word may start after the `n` of a line break.

    So anchors are dropped, but for `\\b` at a pattern's start, where that `n` can be matched in its place.
    """
    is_first = _OPENINGS.fullmatch(anchor.string, 0, anchor.start())
    return r"(?:\b|\\[nrtbf])" if anchor[0] == r"\b" and is_first else "(?:)"


@functools.lru_cache(4096)
def _widened_atom(atom: str) -> str:
    """An atom is a part of a pattern that matches one character."""
    matches = re2.compile(f"(?s:{atom})", re2_options()).fullmatch
    letters = "".join(letter for sign, letter in _LETTER_OF.items() if matches(sign))
    spellings = [rf"\\+[{letters}]"] * bool(letters) + [r"\\+"] * bool(matches("\\"))
    return f"(?:{'|'.join((atom, *spellings))})" if spellings else atom
