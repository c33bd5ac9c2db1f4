"""httpx clients that choose each request's proxy by `proxy_for`, and not by httpx's own rules."""

import ssl
from typing import Any

import httpx
from yarl import URL

from toolway.net.proxies import proxy_for


def client(verify: ssl.SSLContext | bool = True, **settings: Any) -> httpx.Client:
    """`settings` are httpx's."""
    return httpx.Client(transport=_Transport(verify), **settings)


def async_client(verify: ssl.SSLContext | bool = True, **settings: Any) -> httpx.AsyncClient:
    return httpx.AsyncClient(transport=_AsyncTransport(verify), **settings)


def with_path(url: str, path: str) -> str:
    """A service's URL with `path` at its end, unless it is there already. A query stays a query."""
    base, mark, query = url.partition("?")
    return f"{base.rstrip('/').removesuffix(path)}{path}{mark}{query}"


def _proxy(request: httpx.Request) -> str | None:
    try:
        proxy = proxy_for(URL(str(request.url), encoded=True))
    except ValueError:
        proxy = URL()
    if proxy is not None and (proxy.scheme not in ("http", "https") or not proxy.host):
        # The value is not shown, because it may hold a password.
        raise httpx.ProxyError(f"{request.url.scheme.upper()}_PROXY must be an http:// or https:// URL")
    return str(proxy) if proxy else None


class _Transport(httpx.BaseTransport):
    def __init__(self, verify: ssl.SSLContext | bool) -> None:
        self._verify = verify
        self._routes: dict[str | None, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if (proxy := _proxy(request)) not in self._routes:
            self._routes.setdefault(proxy, httpx.HTTPTransport(self._verify, proxy=proxy))
        return self._routes[proxy].handle_request(request)

    def close(self) -> None:
        for route in self._routes.values():
            route.close()


class _AsyncTransport(httpx.AsyncBaseTransport):
    def __init__(self, verify: ssl.SSLContext | bool) -> None:
        self._verify = verify
        self._routes: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (proxy := _proxy(request)) not in self._routes:
            self._routes[proxy] = httpx.AsyncHTTPTransport(self._verify, proxy=proxy)
        return await self._routes[proxy].handle_async_request(request)

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.aclose()
