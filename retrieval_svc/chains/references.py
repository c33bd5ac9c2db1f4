"""Prerequisites that a description states in so many words."""

import re
from collections.abc import Iterator, Mapping

from retrieval_svc.chains.profile import Argument, Profile
from retrieval_svc.text.analysis import sentences
from retrieval_svc.text.grammar import IDS, words_of

MAX_QUOTE = 160

# Only a name of several words, or one in backticks, cannot be mistaken for prose.
_TOOL_NAME = re.compile(r"`([\w.-]+)`|\b([A-Za-z][a-z0-9]*(?:[A-Z][a-z0-9]*|[_-][A-Za-z0-9]+)+)")
_CALL = r"(?:call|calling|use|using|run|running|invoke|with)(?: the)?(?: tool)? \W?"
_GIVES = re.compile(
    r"\b(?:(?:returned|obtained|retrieved|received|created|generated|provided|found|comes?|get\w*|response|output)"
    r" (?:\w+ ){0,5}?(?:by|from|of|with|using|via|through|calling|called)|from)"
    r"(?: an?| the)?(?: call to)? \W?$"
    rf"|\bto (?:get|find|obtain|retrieve|list|look up|create)\b[^.]{{0,80}}\b{_CALL}$",
    re.IGNORECASE,
)
_CALL_END = re.compile(rf"\b{_CALL}$", re.IGNORECASE)
_TO_GET = re.compile(r"\W?(?: \w+){0,2} to (?:get|find|obtain|retrieve|list|look up|create)\b")
_FIRST_BEFORE = re.compile(
    rf"\b(?:must first|first,? you must|should first|need to first|^first)\b[^.]{{0,80}}\b{_CALL}$"
    rf"|\bbefore (?:you (?:can )?)?(?:call|use|run|calling|using) this\b[^.]{{0,100}}\b{_CALL}$"
    r"|\b(?:only|must be called|call this(?: \w+)?) after(?: calling| you call)?(?: the)? \W?$",
    re.IGNORECASE,
)
_FIRST_AFTER = re.compile(r"\W?(?: (?:tool|function|operation))? (?:first\b|before (?:\w+ ){0,2}this\b)")
_NOT_ALWAYS = re.compile(r"\b(?:if|not|instead|unless|either|otherwise)\b", re.IGNORECASE)
_REQUIRED = re.compile(r"(?<=\. )Required(?: (?:for|unless) [\w ]{3,60})?(?=\.)")
_MUST_GIVE = re.compile(r"[Yy]ou must (?:specify|provide|supply|pass) (?:an?|the) ([\w ]{3,40})")


def _mentions(
    text: str, profile: Profile, tools: Mapping[str, Profile]
) -> Iterator[tuple[Profile, str, str, str]]:
    """Each other tool of the backend that a text names, its sentence, and the text on either side."""
    if not any((quoted or plain) in tools for quoted, plain in _TOOL_NAME.findall(text)):
        return
    for sentence in sentences(text):
        for match in _TOOL_NAME.finditer(sentence):
            other = tools.get(match[1] or match[2])
            if other and other is not profile:
                before = sentence[: match.start()][-MAX_QUOTE:]
                yield other, _quote(sentence, match[0], tools), before, sentence[match.end() :]


def _quote(sentence: str, kept: str, tools: Mapping[str, Profile]) -> str:
    """Without the names of further tools, which may be hidden from whoever reads it."""
    return _TOOL_NAME.sub(
        lambda one: "…" if one[0] != kept and (one[1] or one[2]) in tools else one[0],
        sentence[: 2 * MAX_QUOTE],
    )[:MAX_QUOTE]


def sources_of(
    profile: Profile, argument: Argument, tools: Mapping[str, Profile]
) -> Iterator[tuple[Profile, str]]:
    """The tools that an argument's description gives as the source of its value."""
    for other, sentence, before, after in _mentions(argument.description, profile, tools):
        if _GIVES.search(before) or (_CALL_END.search(before) and _TO_GET.match(after)):
            yield other, sentence


def called_first(profile: Profile, tools: Mapping[str, Profile]) -> Iterator[tuple[Profile, str]]:
    """The tools that a tool's description says to call before it."""
    if not any(word in profile.description.lower() for word in ("first", "before", "after")):
        return
    for other, sentence, before, after in _mentions(profile.description, profile, tools):
        ordered = _FIRST_BEFORE.search(before) or (_CALL_END.search(before) and _FIRST_AFTER.match(after))
        if ordered and not _NOT_ALWAYS.search(before):
            yield other, sentence


def demands(text: str) -> list[re.Match[str]]:
    """Where a description says that one must give something, with no other choice."""
    return [match for match in _MUST_GIVE.finditer(text) if " or " not in match[1]]


def demand_for(argument: Argument, tool_demands: list[re.Match[str]]) -> str:
    """The words by which a description asks for an argument that its schema leaves optional, if any."""
    for match in (*tool_demands, *demands(argument.description)):
        if words_of(match[1])[: len(argument.words)] == argument.words:
            return match[0]
    required = argument.words[-1] in IDS and _REQUIRED.search(argument.description)
    return required[0] if required else ""
