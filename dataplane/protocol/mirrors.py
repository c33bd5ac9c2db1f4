"""The HTTP headers in which a modern request repeats parts of its body."""

import base64

_PREFIX, _SUFFIX = "=?base64?", "?="


def encode_header(text: str) -> str:
    if text.isascii() and text.isprintable() and text == text.strip() and not _is_wrapped(text):
        return text
    return f"{_PREFIX}{base64.b64encode(text.encode()).decode()}{_SUFFIX}"


def decode_header(value: str) -> str:
    """Raises ValueError for a wrapper that holds no base64 of UTF-8."""
    if _is_wrapped(value):
        return base64.b64decode(value[len(_PREFIX) : -len(_SUFFIX)], validate=True).decode()
    return value


def _is_wrapped(text: str) -> bool:
    return text.startswith(_PREFIX) and text.endswith(_SUFFIX)
