"""Tells in one pass over encoded JSON which of many patterns might match something in it.

Each pattern is widened so that it also matches its text as JSON spells it, at any depth of JSON within
strings. The widened patterns make one Hyperscan database. The sieve may name a pattern in vain, but misses
none. RE2 would build its automaton as it reads, and with hundreds of patterns every new text would be slow.

Widening for `\\uXXXX` would make the database many times larger. So a payload that has such escapes gets
a second pass, in which they are written out.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import hyperscan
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
_UNICODE_ESCAPES = re.compile(rb"(?<!\\)(?:\\++u[0-9a-fA-F]{4})+")
_BACKSLASHES, _PART_OF_AN_ESCAPE = re.compile(rb"\\+"), re.compile(rb"[\\0-9A-Za-z]")
_FLAGS = hyperscan.HS_FLAG_SINGLEMATCH | hyperscan.HS_FLAG_UTF8


class Sieve:
    """One thread may use it at a time. It reads UTF-8."""

    def __init__(self, patterns: Sequence[str]) -> None:
        """`patterns` are RE2's. Raises `hyperscan.error` for one that is too large, or matches any text."""
        self._escape = len(patterns)
        expressions = [pattern.encode() for pattern in (*map(widened, patterns), _UNICODE_ESCAPE)]
        self._database = hyperscan.Database()
        self._database.compile(expressions, ids=list(range(len(expressions))), flags=_FLAGS)

    def __getstate__(self) -> tuple[int, bytes]:
        return self._escape, hyperscan.dumpb(self._database)

    def __setstate__(self, state: tuple[int, bytes]) -> None:
        self._escape, self._database = state[0], hyperscan.loadb(state[1], hyperscan.HS_MODE_BLOCK)
        self._database.scratch = hyperscan.Scratch(self._database)

    def hits(self, text: bytes) -> list[int]:
        """The places of the patterns that might match, and one place more if the text has a `\\uXXXX`.

        It is empty for a payload that is clean, and runs at native speed whatever it meets.
        """
        places: list[int] = []
        self._database.scan(text, _note_hit, 0, places)
        return places

    def may_match(self, json: bytes) -> bool:
        places = self.hits(json)
        return bool(
            self.hits(_UNICODE_ESCAPES.sub(_written_out, json)) if places == [self._escape] else places
        )


def _note_hit(place: int, start: int, end: int, flags: int, places: Any) -> None:
    places.append(place)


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
