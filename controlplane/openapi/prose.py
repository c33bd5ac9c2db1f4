"""Names and descriptions in the forms that model APIs take."""

import html
import re
from functools import lru_cache

from toolway.catalog.aliases import with_hash
from toolway.catalog.names import in_ascii

NAME_CHARACTERS = 64

_MARKUP = re.compile(
    r"</?(?:p|br|a|b|i|em|strong|code|ul|ol|li|div|span|pre|note|important|h[1-6])\b[^<>]{0,300}>",
    re.IGNORECASE,
)
_BLANKS = re.compile(r"\s{2,}")
_SENTENCE_END = re.compile(r".*[.!?。](?=\s)", re.DOTALL)


@lru_cache(maxsize=8192)
def shorten(text: str, limit: int) -> str:
    """Text without HTML tags in at most `limit` characters, cut after a sentence where it can be."""
    text = text[: 4 * limit]
    if "<" in text:
        text = html.unescape(_MARKUP.sub(lambda tag: "" if tag[0][1:3] in ("/a", "/c") else " ", text))
    text = _BLANKS.sub(lambda blanks: "\n" if "\n" in blanks[0] else " ", text).strip()
    if len(text) <= limit:
        return text
    sentences = _SENTENCE_END.match(text, 0, limit + 1)
    if sentences and sentences.end() > limit // 3:
        return sentences[0]
    return text[: limit - 1].rstrip() + "…"


def tool_name(source: str, *, transliterate: bool = True) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", in_ascii(source) if transliterate else source)
    return name if len(name) <= NAME_CHARACTERS else with_hash(name, source)
