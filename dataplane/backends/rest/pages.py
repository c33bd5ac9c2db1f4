"""The title and visible text of an HTML error page, whose markup and styles tell a model nothing."""

from html.parser import HTMLParser

# The parser runs on the worker's one thread, so it reads this much of a page at most, piece by piece.
MAX_PAGE_CHARACTERS, PIECE_CHARACTERS = 512_000, 8_000
MAX_TAGS = 3_000
# A page names its error at the start. What follows is navigation, or a debugger's dump of the settings.
MAX_TEXT_CHARACTERS = 2_000

_UNSEEN = {"script", "style", "svg", "template", "textarea", "nav"}
_INLINE = {"a", "b", "code", "em", "font", "i", "small", "span", "strong", "sub", "sup", "u"}
_CELLS = {"td", "th"}


class _VisibleText(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.tags = 0
        self._unseen = ""

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.tags += 1
        if tag in _UNSEEN and not self._unseen:
            self._unseen = tag
        self._break_at(tag)

    def handle_endtag(self, tag: str) -> None:
        self.tags += 1
        if tag == self._unseen:
            self._unseen = ""
        self._break_at(tag)

    def _break_at(self, tag: str) -> None:
        if tag not in _INLINE:
            self.parts.append(" " if tag in _CELLS else "\n")

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self.parts.append(data.replace("\n", " "))


def is_page(text: str, media_type: str) -> bool:
    """Servers label plain text and JSON as HTML, and HTML as anything, so the text itself decides."""
    start = text[:200].lstrip().lower()
    return start.startswith(("<!doctype html", "<html")) or ("html" in media_type and start[:1] == "<")


def visible_text(page: str) -> str:
    parser = _VisibleText()
    for at in range(0, min(len(page), MAX_PAGE_CHARACTERS), PIECE_CHARACTERS):
        parser.feed(page[at : at + PIECE_CHARACTERS])
        if parser.tags > MAX_TAGS:
            break
    else:
        parser.close()
    lines = (" ".join(line.split()) for line in "".join(parser.parts).split("\n"))
    # The first heading usually repeats the title.
    return "\n".join(dict.fromkeys(filter(None, lines)))
