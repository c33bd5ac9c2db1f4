"""The cookies of one backend session, by which a balancer finds the node that holds the session.

A jar serves one endpoint for the life of one session, so it needs no domains, paths or times of expiry.
"""

import re
from collections.abc import Mapping

# Bounds what a backend can add to each request and to a session's record. Browsers allow one cookie as much.
MAX_COOKIE_CHARACTERS = 4096

_DELETED = re.compile(r";\s*max-age\s*=\s*(0\b|-)", re.IGNORECASE)


class CookieJar:
    __slots__ = ("header",)

    def __init__(self, header: str = "") -> None:
        self.header = header

    def take(self, headers: Mapping[str, str]) -> None:
        """Keep what a reply sets."""
        if "set-cookie" not in headers:
            return
        for name, line in headers.items():
            cookie = line.partition(";")[0].strip()
            if name.lower() == "set-cookie" and "=" in cookie and cookie.isascii() and cookie.isprintable():
                header = _joined(self.header, cookie, deleted=bool(_DELETED.search(line)))
                if len(header) <= MAX_COOKIE_CHARACTERS:
                    self.header = header

    def added_to(self, headers: dict[str, str]) -> dict[str, str]:
        """A cookie that the request has already, such as its credential, wins over one of the same name."""
        own = [value for name, value in headers.items() if name.lower() == "cookie"]
        others = {name: value for name, value in headers.items() if name.lower() != "cookie"}
        return others | {"Cookie": _joined(self.header, own[-1]) if own else self.header}


def _joined(older: str, newer: str, *, deleted: bool = False) -> str:
    names = {cookie.partition("=")[0].strip() for cookie in newer.split(";")}
    kept = [
        cookie for cookie in older.split("; ") if cookie and cookie.partition("=")[0].strip() not in names
    ]
    return "; ".join(kept if deleted else [*kept, newer])
