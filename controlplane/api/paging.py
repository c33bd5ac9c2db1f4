"""Pages of a sorted list. A token holds the last name, so a write between two pages skips nothing."""

import base64
import bisect
from collections.abc import Sequence

from toolway.errors import UserError

DEFAULT_PAGE_SIZE = 100
# Keeps a page of ordinary resources under the 4 MiB that gRPC clients accept by default.
MAX_PAGE_SIZE = 1000

_MARK = "after:"


def page(names: Sequence[str], size: int, token: str) -> tuple[Sequence[str], str]:
    """One page of the sorted `names`, and the token of the next if there is one."""
    if size < 0:
        raise UserError("page_size must not be negative.")
    start = bisect.bisect_right(names, _last_name(token)) if token else 0
    end = start + min(size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    following = (
        base64.urlsafe_b64encode((_MARK + names[end - 1]).encode()).decode() if end < len(names) else ""
    )
    return names[start:end], following


def _last_name(token: str) -> str:
    try:
        text = base64.urlsafe_b64decode(token).decode()
    except ValueError:
        text = ""
    if not text.startswith(_MARK):
        raise UserError("page_token is not one that this API gave.")
    return text.removeprefix(_MARK)
