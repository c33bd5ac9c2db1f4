"""Where a document or a redirect may send the gateway."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

Address = IPv4Address | IPv6Address
# The grammar of a method, or of the name of a header or cookie (RFC 9110).
HTTP_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

Resolver = Callable[[str], Awaitable[list[str]]]

# Metadata services that lie outside the link-local ranges: AWS over IPv6, and Alibaba Cloud.
_METADATA = (ip_network("fd00:ec2::/32"), ip_network("100.100.100.200/32"))
_NAT64 = ip_network("64:ff9b::/96")


async def resolve(host: str) -> list[str]:
    """A host's addresses, or none where only a proxy can resolve it."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in found]


def literal(host: str) -> Address | None:
    """The address that a host spells, also in the hexadecimal, octal and short forms that resolvers take."""
    try:
        if ":" not in host:
            return IPv4Address(socket.inet_aton(host.rstrip(".")))
        address = IPv6Address(host)
    except (OSError, ValueError):
        return None
    return address.ipv4_mapped or (ip_address(address.packed[-4:]) if address in _NAT64 else address)


def is_link_local(host: str) -> bool:
    """Whether a host is an address at which clouds hand out their machines' credentials."""
    address = literal(host)
    return address is not None and (address.is_link_local or any(address in block for block in _METADATA))


async def addresses_of(url: str, resolver: Resolver) -> list[str]:
    host = urlsplit(url).hostname or ""
    return [host] if literal(host) else await resolver(host)


def origin_of(url: str) -> str:
    """Raises ValueError for what is no HTTP URL."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "\\" in parts.netloc:
        raise ValueError("not an http or https URL")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"{parts.scheme}://{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
