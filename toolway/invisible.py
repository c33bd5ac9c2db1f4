"""Shows a person the characters that a screen would hide, or that would reorder the text around them."""

import json
import re

import msgspec

# `str.isprintable` takes these for letters and marks, but they draw nothing: fillers, joiners, variation
# selectors and the blank Braille pattern.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def spelled_out(text: str) -> str:
    """Each invisible character becomes JSON's escape for it, so JSON on one line keeps its value."""
    hidden = (each for each in set(text) if not each.isprintable() or _BLANK.match(each))
    return text.translate({ord(each): json.dumps(each)[1:-1] for each in hidden})


def readable_json(text: str) -> str:
    """JSON from one line, indented and spelled out. Its numbers keep every digit."""
    return msgspec.json.format(spelled_out(text), indent=2)
