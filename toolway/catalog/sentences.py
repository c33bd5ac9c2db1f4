"""Turns a tool's description into plain sentences, for a reply or a model that reads only their start."""

import html
import re

# A sentence up to this long can stand in for a summary, since every hit has room for it.
MODEST_CHARS = 100
# Only this much of a description is cleaned, which bounds the work on a huge one.
READ_CHARS = 700

# A sentence ends at one of these, but not in "e.g." or "i.e.".
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\be\.g\.)(?<!\bi\.e\.)\s+|(?<=[.!?]\")\s+|(?<=。)")
# Code, a comment, or a tag that sets a note apart.
_BREAK = re.compile(r"```.*?(?:```|\Z)|<!--.*?(?:-->|\Z)|\{%.*?%\}|</?aside\b[^<>]*>", re.DOTALL)
# A table's row, a rule, a heading's underline, or the mark of a note such as "[!NOTE]".
_LAYOUT = re.compile(r"^[ \t>]*(?:\|.*|[-=*_]{3,}[ \t]*|\[!\w+\][ \t]*|:::.*)$", re.MULTILINE)
_LINK = re.compile(r"!?\[([^\[\]]*)\]\([^()\s]*(?:\([^()\s]*\)[^()\s]*)?\)")
_REFERENCE_LINK = re.compile(r"(?<![\w\]])\[([^\[\]]+)\]\[[\w-]+\]")
_TAG = re.compile(
    r"</?(?:a|b|br|code|div|em|h[1-6]|hr|i|img|li|ol|p|pre|span|strong|sup|table|t[dhr]|u|ul)\b[^<>]*>",
    re.IGNORECASE,
)
# A pictograph, or the backslash with which Markdown breaks a line.
_ORNAMENT = re.compile(r"[\u2600-\u27bf\U0001f300-\U0001faff]\ufe0f?|\\$", re.MULTILINE)
_EMPHASIS = re.compile(r"(?<![\w*/])(\*{1,3}|_)(?=[^\W_])([^*\n]{1,300}?)(?<=[^\s_])\1(?![\w*])")
_LINE_MARK = re.compile(r"(?:#{1,6}|(?P<item>[-*+]|\d{1,2}\.))\s+")
# What follows such a label, on its line or in a list, is no more use than the label.
_LABEL = re.compile(
    r"(?:(?:required|oauth2?|api) )*(?:scopes?|permissions?|rate limits?)(?: required| needed| label)? ?:",
    re.IGNORECASE,
)
# The gateway holds the credentials, so the model can do nothing about what they must allow.
_PERMISSIONS = re.compile(
    r"\b(?:requires?|needs?|must have)\b.{0,80}\b(?:scopes?|permissions?)\b"
    r"|\boauth2? (?:scopes?|requires)\b|\b(?:requires?|without) authentication\b|\baccessed anonymously\b"
    r"|\bmust (?:authenticate|use an? (?:[\w-]+ ){0,2}(?:token|jwt))\b"
    r"|\b(?:scopes?|permissions?) (?:is|are) (?:required|needed)\b",
    re.IGNORECASE,
)
# The link or the example that such a sentence was written for is gone.
_POINTER = re.compile(r"(?:for more (?:information|details)|learn more|read more)\b|\w+:$", re.IGNORECASE)
_PERMISSION_WORDS = ("scope", "permission", "auth", "anonymous", "must use")
_LEAD_IN = re.compile(
    r"(?:this (?:api )?(?:endpoint|method|operation|call|api|tool) (?:allows you to|lets you|is used to)"
    r"|use this (?:endpoint|method|operation|call|api|tool) to"
    r"|you can(?= (?:create|fetch|get|list|retrieve|update|delete)\b)) (?=[a-z])",
    re.IGNORECASE,
)
# A summary such as "ListBookings" or "get_user()".
_IDENTIFIER = re.compile(r"\w*(?:[a-z\d][A-Z]|[a-z]_)\w+(?:\(\))?\.?", re.ASCII)
# Four letters of a word are the same in "Delete" and "Deletes".
_WORD_START = re.compile(r"\b\w{3,4}")


def sentences_of(description: str) -> list[str]:
    text = _LINK.sub(r"\1", _LAYOUT.sub("", _BREAK.sub("\n\n", description[:READ_CHARS])))
    text = _REFERENCE_LINK.sub(r"\1", text)
    text = _ORNAMENT.sub("", html.unescape(_TAG.sub(" ", text))).replace("`", "")
    if "*" in text or " _" in text:
        text = _EMPHASIS.sub(r"\2", text)
    split = (one for block in _blocks(text) for one in _SENTENCE_END.split(block) if one.strip())
    found = list(map(_without_lead_in, split))
    # The last sentence of a text that was cut is not whole.
    found = list(dict.fromkeys(found[:-1] if len(description) > READ_CHARS and found[1:] else found))
    # The first sentence says what the tool does, even if that is about permissions.
    kept = found[:1] + [one for one in found[1:] if not _is_boilerplate(one)]
    at = int(kept[:1] == ["Deprecated."])
    if len(kept) > at + 1 and (_IDENTIFIER.fullmatch(kept[at]) or _repeats(kept[at + 1], kept[at])):
        del kept[at]
    return kept


def _without_lead_in(sentence: str) -> str:
    at = match.end() if (match := _LEAD_IN.match(sentence)) else 0
    return sentence[at].upper() + sentence[at + 1 :] if at else sentence


def _is_boilerplate(sentence: str) -> bool:
    # Few sentences have either word, and looking for them is far quicker than the pattern.
    lower = sentence.lower()
    may_be_permissions = any(word in lower for word in _PERMISSION_WORDS)
    is_permissions = may_be_permissions and _PERMISSIONS.search(sentence)
    return bool(is_permissions or _LABEL.match(sentence) or _POINTER.match(sentence))


def _repeats(sentence: str, summary: str) -> bool:
    """Whether a sentence of modest length says all that the summary before it does."""
    starts = _WORD_START.findall(summary.lower())
    return (
        len(starts) > 1
        and len(sentence) < MODEST_CHARS
        and all(start in sentence.lower() for start in starts)
    )


def _blocks(text: str) -> list[str]:
    """The summary, and each heading, paragraph and list, on one line and with a full stop."""
    blocks: list[str] = []
    ended, under_label, in_list = True, False, False
    for number, line in enumerate(text.strip().splitlines()):
        line = " ".join(line.lstrip(" \t>").split())
        mark = _LINE_MARK.match(line)
        # A first line that the next one does not go on from is a summary.
        after_summary = number == 1 and not line[:1].islower()
        is_label, is_item = bool(_LABEL.match(line)), bool(mark and mark["item"])
        if under_label and (is_item or " " not in line):
            continue
        under_label, said = is_label, line[mark.end() :] if mark else line
        if is_item and blocks and (in_list or blocks[-1].endswith(":")):
            blocks[-1] = f"{blocks[-1].rstrip('.,;')};" if in_list else blocks[-1]
            blocks[-1] += f" {said}"
        elif line and (ended or mark or after_summary or is_label):
            blocks.append(said)
        elif line:
            blocks[-1] += f" {line}"
        in_list = is_item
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
