"""Turns a tool's description into plain sentences, for a reply that shows only their start."""

import html
import re

# A sentence up to this long can stand in for a summary, since every hit has room for it.
MODEST_CHARS = 100

# A sentence ends at one of these, but not in "e.g." or "i.e.".
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\be\.g\.)(?<!\bi\.e\.)\s+|(?<=[.!?]\")\s+|(?<=。)")
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
# A table's row, a rule, a heading's underline, or the mark of a note such as "[!NOTE]".
_LAYOUT = re.compile(r"^[ \t>]*(?:\|.*|[-=*_]{3,}[ \t]*|\[!\w+\][ \t]*)$", re.MULTILINE)
_LINK = re.compile(r"!?\[([^\[\]]*)\]\([^()\s]*(?:\([^()\s]*\)[^()\s]*)?\)")
_TAG = re.compile(r"</?(?:a|b|br|code|div|em|h[1-6]|i|li|ol|p|span|strong|ul)\b[^<>]*>", re.IGNORECASE)
_EMPHASIS = re.compile(r"(?<![\w*/])(\*{1,3}|_)(?=\w)([^*_\n]{1,200})(?<=\S)\1(?![\w*])")
_LINE_MARK = re.compile(r"(?:#{1,6}|[-*+]|\d{1,2}\.)\s+")
# The gateway holds the credentials, so the model can do nothing about what they must allow.
_PERMISSIONS = re.compile(
    r"^(?:(?:required|oauth2?) )?(?:scopes?|permissions?)(?: required| needed)? ?:"
    r"|\b(?:requires?|needs?|must have)\b.{0,80}\b(?:scopes?|permissions?)\b"
    r"|\b(?:scopes?|permissions?) (?:is|are) (?:required|needed)\b",
    re.IGNORECASE,
)
# The link that such a sentence was written for is gone.
_POINTER = re.compile(r"(?:for more (?:information|details)|learn more|read more)\b", re.IGNORECASE)
# Four letters of a word are the same in "Delete" and "Deletes".
_WORD_START = re.compile(r"\b\w{3,4}")


def sentences_of(description: str) -> list[str]:
    text = _LINK.sub(r"\1", _LAYOUT.sub("", _CODE_BLOCK.sub("\n\n", description)))
    text = html.unescape(_TAG.sub(" ", text)).replace("`", "")
    if "*" in text or " _" in text:
        text = _EMPHASIS.sub(r"\2", text)
    found = [one for block in _blocks(text) for one in _SENTENCE_END.split(block) if one.strip()]
    # The first sentence says what the tool does, even if that is about permissions.
    kept = found[:1] + [one for one in found[1:] if not _is_boilerplate(one)]
    return kept[1:] if len(kept) > 1 and _repeats(kept[1], kept[0]) else kept


def _is_boilerplate(sentence: str) -> bool:
    # Few sentences have either word, and looking for them is far quicker than the pattern.
    lower = sentence.lower()
    may_be_permissions = "scope" in lower or "permission" in lower
    return bool((may_be_permissions and _PERMISSIONS.search(sentence)) or _POINTER.match(sentence))


def _repeats(sentence: str, summary: str) -> bool:
    """Whether a sentence of modest length says all that the summary before it does."""
    starts = _WORD_START.findall(summary.lower())
    return (
        len(starts) > 1
        and len(sentence) < MODEST_CHARS
        and all(start in sentence.lower() for start in starts)
    )


def _blocks(text: str) -> list[str]:
    """The summary, and each heading, paragraph and list item, on one line and with a full stop."""
    blocks: list[str] = []
    ended = True
    for number, line in enumerate(text.strip().splitlines()):
        line = " ".join(line.lstrip(" \t>").split())
        mark = _LINE_MARK.match(line)
        # A first line that the next one does not go on from is a summary.
        after_summary = number == 1 and not line[:1].islower()
        is_label = bool(_PERMISSIONS.match(line))
        if line and (ended or mark or after_summary or is_label):
            blocks.append(line[mark.end() :] if mark else line)
        elif line:
            blocks[-1] += f" {line}"
        ended = not line or line.startswith("#") or is_label
    if len(blocks) == 1:
        return blocks
    return [block if block.endswith(tuple('.!?:;,。"')) else f"{block}." for block in blocks]


def opening(sentences: list[str], room: int) -> str:
    """As many whole sentences as fit in `room` characters, or else the start of the first."""
    text = "".join(sentences[:1])
    if len(text) > room:
        return text[: room - 1].rsplit(" ", 1)[0] + "…"
    for sentence in sentences[1:]:
        if len(text) + len(sentence) >= room:
            break
        text += f" {sentence}"
    return text
