"""Takes the names and values out of a query, so that they are not read as its topic.

In 'Rename the "Press release" task', the topic is a task and not a release. A value whose shape tells its
kind leaves the word for that kind behind: "+1 415 555 0100" becomes "phone".
"""

import calendar
import mimetypes
import re
from collections.abc import Callable

from retrieval_svc.text.analysis import keywords

# A longer quotation is a pasted text, or a quotation mark that was never closed.
MAX_QUOTED_CHARS = 200

_QUOTED = re.compile(
    "|".join(
        rf"(?<![A-Za-z0-9]){start}[^{start}{end}\n]{{1,{MAX_QUOTED_CHARS}}}{end}(?![A-Za-z0-9])"
        for start, end in ('""', "''", "“”", "\u2018\u2019", "„“", "«»", "「」")
    )
)
_DAYS = "|".join([*calendar.day_name, "today", "tomorrow", "yesterday", "tonight"])
# Each shape, with the words that stand for it. A shape starts a word, and the first that fits wins.
_SHAPES = {
    r"[\w.+-]+@[\w-]+\.[\w.-]*\w": "email",
    r"@[\w.-]*\w": "user",
    r"#[^\W\d][\w-]*": "channel",
    r"\+\d[\d ()-]{6,20}\d": "phone",
    r"[$€£¥]\d[\d,.]*k?": "amount",
    rf"(?i:{_DAYS})\b": "",
}
_SHAPED = re.compile(rf"(?<![\w.+@#-])(?:{'|'.join(f'({shape})' for shape in _SHAPES)})")
_KINDS = list(_SHAPES.values())
_URL = re.compile(r"https?://(\S+)")
_URL_WORD = re.compile(r"(?<![^./])[a-z]+(?![^./?#])")
# A word, or a technical term such as "IPv6", which has too few digits for an id.
_TERM = re.compile(r"[A-Za-z]+\d?[A-Za-z]*")
_TOKEN = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_./:-]*[A-Za-z0-9])?")


def without_quotations(text: str) -> str:
    rest = _QUOTED.sub(" ", text)
    return rest if keywords(rest) else text


def without_values(text: str, is_topic: Callable[[str], bool]) -> str:
    """`is_topic` says whether the tools' names and summaries have a lower-case word."""

    def token(match: re.Match[str]) -> str:
        written = match[0]
        if _TERM.fullmatch(written) or is_topic(written.lower()):
            return written
        stem, _, extension = written.rpartition(".")
        if stem and f".{extension.lower()}" in mimetypes.types_map:
            return f"{extension} file"
        return "" if any(map(str.isdigit, written)) else written

    def url(match: re.Match[str]) -> str:
        """An address often names the kind of thing that it leads to."""
        return " ".join(filter(is_topic, _URL_WORD.findall(match[1].partition("/")[2]))) or "url"

    text = _URL.sub(url, text)
    rest = _TOKEN.sub(token, _SHAPED.sub(lambda match: _KINDS[(match.lastindex or 0) - 1], text))
    return " ".join(rest.split())
