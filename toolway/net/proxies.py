"""The one reading of HTTP_PROXY, HTTPS_PROXY and NO_PROXY, which every outgoing HTTP request follows."""

import ipaddress
import os

from yarl import URL


def proxy_for(url: URL) -> URL | None:
    """Reads the variables as Go does: with CIDR blocks, and never for loopback."""
    proxy = _variable(f"{url.scheme}_proxy")
    exempt = ["localhost", "127.0.0.0/8", "::1", *_variable("no_proxy").lower().replace(",", " ").split()]
    if not proxy or any(_covers(entry, url) for entry in exempt):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _covers(entry: str, url: URL) -> bool:
    try:
        return ipaddress.ip_address(url.raw_host or "") in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        host = f"[{url.raw_host}]" if ":" in (url.raw_host or "") else url.raw_host
        names = (f".{host}", f".{host}:{url.port}")
        return entry == "*" or any(name.endswith("." + entry.lstrip("*.")) for name in names)
