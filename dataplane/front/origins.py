"""Keeps web pages from using a gateway that their visitor can reach."""

import functools
from collections.abc import Mapping
from urllib.parse import urlsplit

from dataplane.http.asgi import HttpError
from toolway.net.hosts import OwnHosts
from toolway.net.ports import is_loopback
from toolway.options import WorkerOptions


class Origins:
    def __init__(self, options: WorkerOptions) -> None:
        public = urlsplit(options.public_url or "")
        self._hosts = OwnHosts(options.listen, options.public_url)
        self._own = f"{public.scheme}://{public.netloc}".lower()
        self._others = {origin.rstrip("/").lower() for origin in options.allowed_origins}
        self._check = functools.lru_cache(maxsize=256)(self._cors_headers)

    def check(self, headers: Mapping[bytes, bytes]) -> tuple[tuple[bytes, bytes], ...]:
        """Raises HttpError, or gives the CORS headers that the response needs."""
        return self._check(headers.get(b"host", b""), headers.get(b"origin"))

    def _cors_headers(self, host: bytes, origin: bytes | None) -> tuple[tuple[bytes, bytes], ...]:
        name = _hostname(b"//" + host)
        if name not in self._hosts:
            raise HttpError(403, f"This gateway does not serve the host {name!r}. Name it in --public-url.")
        if origin is None:
            return ()
        page = origin.decode("latin-1").lower()
        if page in self._others:
            return (
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", b"mcp-session-id, www-authenticate, retry-after"),
                (b"vary", b"origin"),
            )
        if page != self._own and not (is_loopback(_hostname(origin)) and is_loopback(name)):
            raise HttpError(403, f"Pages from {page} may not use this gateway. Name it in --allowed-origin.")
        return ()


def _hostname(url: bytes) -> str:
    try:
        return urlsplit(url.decode("latin-1")).hostname or ""
    except ValueError:
        return ""
