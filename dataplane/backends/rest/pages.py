"""The title and visible text of an HTML error page, whose markup and styles tell a model nothing."""

import html
import re
from itertools import islice

# The page is read on the worker's one thread, so only this much of it is.
MAX_PAGE_CHARACTERS, MAX_TAGS = 512_000, 5_000
# A page names its error at the start. What follows is navigation, or a debugger's dump of the settings.
MAX_TEXT_CHARACTERS = 2_000

# `html.parser` takes quadratic time on tags that never close. Here what never closes runs to the page's end.
_TOKEN = re.compile(
    r"(?P<text>[^<]+|<(?![/!?a-z]))|<!--.*?(?:-->|\Z)"
    r"|<(?P<unseen>script|style|svg|template|textarea|nav)(?=[\s>]).*?(?:</(?P=unseen)[^>]*>?|\Z)"
    r"|</?(?P<tag>\w*)[^>]*>?",
    re.DOTALL | re.IGNORECASE,
)
# It names no character, and `html.unescape` raises on the longest.
_LONG_NUMBER = re.compile(r"&#\d{8,};?")
# What stands for each of these tags. Any other starts a new line.
_JOINTS = {
    **dict.fromkeys(("a", "b", "code", "em", "font", "i", "small", "span", "strong", "sub", "sup", "u"), ""),
    **dict.fromkeys(("td", "th"), " "),
}


def is_page(text: str, media_type: str) -> bool:
    """Servers label plain text and JSON as HTML, and HTML as anything, so the text itself decides."""
    start = text[:200].lstrip().lower()
    return start.startswith(("<!doctype html", "<html")) or ("html" in media_type and start[:1] == "<")


def visible_text(page: str) -> str:
    tokens = islice(_TOKEN.finditer(page, 0, MAX_PAGE_CHARACTERS), 2 * MAX_TAGS)
    text = "".join(
        token["text"].replace("\n", " ") if token["text"] else _JOINTS.get((token["tag"] or "").lower(), "\n")
        for token in tokens
    )
    lines = (" ".join(line.split()) for line in html.unescape(_LONG_NUMBER.sub("", text)).split("\n"))
    # The first heading usually repeats the title.
    return "\n".join(dict.fromkeys(filter(None, lines)))
