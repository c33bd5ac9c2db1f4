"""The `rate` of a limit."""

import re

_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}
_RATE = re.compile(r"([1-9][0-9]{0,11}) *(?:/|per) *([1-9][0-9]{0,5})? *([a-z]+?)s?")


def parse_rate(text: str) -> tuple[int, int]:
    """Calls and seconds, from the likes of `600/minute` or `5/10s`. Raises ValueError."""
    match = _RATE.fullmatch(text.strip().lower())
    if not match or match[3] not in _SECONDS or text.strip().endswith("ms"):
        raise ValueError(text)
    return int(match[1]), int(match[2] or 1) * _SECONDS[match[3]]
