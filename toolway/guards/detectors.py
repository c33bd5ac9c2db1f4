"""The kinds of data that a guard can `find`, apart from the secrets of `secret_rules`.

The exact patterns here use Python's `re` for its look-behinds. Each has a bounded length or never steps back,
so it takes linear time. Patterns that come from elsewhere run on RE2.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import re2

Span = tuple[int, int]


class Detector(NamedTuple):
    # What a mask and a note call the data.
    kind: str
    # An RE2 pattern that matches wherever `spans` might find something.
    rough: str
    spans: Callable[[str], Iterator[Span]]
    # It reads a member of an object as `"key":"value"`, because the key says what the value is.
    reads_key: bool = True


def re2_options() -> Any:
    options = re2.Options()
    options.log_errors = False
    return options


def custom(pattern: str) -> Detector:
    """Raises `re2.error` for a pattern that RE2 does not take."""
    finditer = re2.compile(pattern, re2_options()).finditer
    return Detector("pattern", pattern, lambda text: (found.span() for found in finditer(text)), False)


def _matches(pattern: str, is_valid: Callable[[str], object] = bool) -> Callable[[str], Iterator[Span]]:
    """The pattern's one group is the data."""
    finditer = re.compile(pattern, re.ASCII).finditer
    return lambda text: (found.span(1) for found in finditer(text) if is_valid(found[1]))


def _digits(text: str) -> str:
    return re.sub("[^0-9]", "", text)


# A word also starts after a terminal's colour code, and after an escape that a log has written out.
_WORD_START = r"(?:(?<![0-9A-Za-z])|(?<=\\[nrt])|(?<=[\[;]m)|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)|(?<=;\d{3}m))"
# A number is no card or phone number if it is part of a word, a decimal fraction or an id with hyphens.
_BEFORE = _WORD_START + r"(?<![0-9]\.)(?<![0-9a-fA-F]{4}-)"
# The same for the sieve, which cannot look behind.
_MAYBE_BEFORE = r"(?:[^0-9A-Za-lopqsu-z.]|\D\.)"
# Tables that keep whole numbers as floats write `.0` after them.
_AFTER = r"(?=(?:\.0)?+(?![0-9A-Za-z]|[.-][0-9]))"
_GAP = "[ \u00a0\u202f-]"
_AFTER_KEY = r"""["']? *[:=] *["']?"""

_CARD = rf"[2-6]\d{{3}}{_GAP}?(?:\d{{4}}{_GAP}?\d{{4}}{_GAP}?\d{{4}}|\d{{6}}{_GAP}?\d{{4,5}})"
# By length: Visa, Mastercard, Mir, JCB, Discover, UnionPay and Maestro; American Express; Diners Club.
_ISSUERS = {
    16: re.compile("4|5[0-8]|2[2-7]|35|6[0-57]"),
    15: re.compile("3[47]"),
    14: re.compile("3(0[0-5]|[689])"),
}


def _is_card(text: str) -> bool:
    digits = _digits(text)
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (
        bool(_ISSUERS[len(digits)].match(digits)) and (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0
    )


_COUNTRIES_BY_IBAN_LENGTH = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN = "|".join(
    rf"(?:{countries.replace(' ', '|')})\d\d(?:{_GAP}?[0-9A-Z]){{{length - 4}}}"
    for length, countries in _COUNTRIES_BY_IBAN_LENGTH.items()
)


def _is_iban(text: str) -> bool:
    compact = re.sub(_GAP, "", text)
    return int("".join(str(int(sign, 36)) for sign in compact[4:] + compact[:4])) % 97 == 1


# Latin, Greek and Cyrillic letters. Scripts without spaces are left out, or a mask would take the sentence.
_LETTER = "A-Za-z\u00c0-\u024f\u0370-\u04ff"
_LOCAL, _LABEL = rf"[{_LETTER}0-9._+-]", rf"[{_LETTER}0-9-]"
_DOMAIN = rf"(?:@|%40)(?:{_LABEL}{{1,63}}+\.){{1,8}}[{_LETTER}]{{2,24}}+"
_EMAIL = re.compile(rf"(?<!{_LOCAL})(?:{_LOCAL}{{1,32}}')?{_LOCAL}++{_DOMAIN}", re.ASCII)
_FROM_AT_SIGN = re.compile("(?:@|%40)[^ ]*+")
# These have the form of an address: `logo@2x.png`, and the user of a Git remote.
_NO_EMAIL = re.compile(r"^git@|\.(png|jpe?g|gif|svg|webp)$")


def _emails(text: str) -> Iterator[Span]:
    """The pattern is slow to try at each letter, so it gets only the words that have an at sign."""
    for ending in _FROM_AT_SIGN.finditer(text):
        for found in _EMAIL.finditer(text, text.rfind(" ", 0, ending.start()) + 1, ending.end()):
            if not _NO_EMAIL.search(found[0]):
                yield found.span()


_SSN = r"\d{3}[- ]\d\d[- ]\d{4}"
_NAMED_SSN = rf"(?i:ssn|social.?security(?:.?number)?){_AFTER_KEY}"


def _is_ssn(text: str) -> bool:
    return not re.match("000|666|9|...00|.....0000", _digits(text))


_INTERNATIONAL = "\\+[1-9](?:[ .()\u00a0-]{0,2}[0-9]){8,14}"
_PHONE = _INTERNATIONAL + r"|(?:1[ .-])?(?:\([2-9]\d\d\) ?|[2-9]\d\d[.-])\d{3}[.-]\d{4}"
_NAMED_PHONE = rf"(?i:phone|mobile|fax)(?i:[ _-]?(?:number|no))?{_AFTER_KEY}"
_ANY_PHONE = r"[+(]?\d(?:[ .()/-]{0,2}\d){6,14}"

# Zero-width and bidirectional controls, fillers, tags, and the supplement of variation selectors.
_HIDDEN = (
    "\u115f\u1160\u180e\u200b\u202a-\u202e\u2060-\u2064\u2066-\u206f\u3164"
    "\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e007f\U000e0100-\U000e01ef"
)
# Emoji and several scripts need these, but only beside their own characters, and at most two in a row.
_JOINING = "\u200c-\u200f\ufe00-\ufe0f"
_INVISIBLE = re.compile(f"[{_HIDDEN}{_JOINING}]+")
_JOINERS = re.compile(f"[{_JOINING}]{{1,2}}")
_FLAG_TAGS = re.compile("\U0001f3f4\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f")


def _invisible(text: str) -> Iterator[Span]:
    for found in _INVISIBLE.finditer(text):
        start, end = found.span()
        before = text[max(start - 1, 0) : start]
        is_joiner = _JOINERS.fullmatch(found[0]) and not (before + text[end : end + 1]).isascii()
        is_byte_order_mark = not start and found[0] == "\ufeff"
        if not (is_joiner or is_byte_order_mark or _FLAG_TAGS.fullmatch(before + found[0])):
            yield start, end


DETECTORS = (
    Detector(
        "email",
        rf"{_LOCAL}(?:@|%40)(?:{_LABEL}+\.)+[{_LETTER}]{{2}}",
        _emails,
        reads_key=False,
    ),
    # The look-ahead lets candidates overlap, so that a number in front of a card does not hide it.
    Detector(
        "card",
        _MAYBE_BEFORE + _CARD,
        _matches(rf"{_BEFORE}(?=({_CARD}){_AFTER})", _is_card),
        reads_key=False,
    ),
    Detector(
        "iban",
        rf"[^0-9A-Z][A-Z]{{2}}\d\d(?:{_GAP}?[0-9A-Z]){{11}}",
        _matches(rf"{_WORD_START}({_IBAN})(?![0-9A-Za-z])", _is_iban),
        reads_key=False,
    ),
    Detector("ssn", _SSN, _matches(rf"{_BEFORE}({_SSN}){_AFTER}", _is_ssn), reads_key=False),
    Detector("ssn", rf"{_NAMED_SSN}\d{{9}}", _matches(rf"{_NAMED_SSN}(\d{{9}}){_AFTER}", _is_ssn)),
    Detector("phone", _PHONE, _matches(rf"{_BEFORE}({_PHONE}){_AFTER}"), reads_key=False),
    Detector("phone", _NAMED_PHONE + _ANY_PHONE, _matches(rf"{_NAMED_PHONE}({_ANY_PHONE}){_AFTER}")),
    Detector("invisible", f"[{_HIDDEN}{_JOINING}]", _invisible, reads_key=False),
)
SECRETS = "secrets"
KINDS = (SECRETS, *dict.fromkeys(detector.kind for detector in DETECTORS))
