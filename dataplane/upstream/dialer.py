"""How a backend's origin is reached: its addresses, a proxy from the environment, and TLS."""

import asyncio
import base64
import functools
import ipaddress
import os
import socket
import ssl
import tempfile
from collections.abc import Callable
from typing import cast
from urllib.parse import SplitResult, unquote, urlsplit

from dataplane.errors import BackendError
from dataplane.upstream.connection import Connection
from dataplane.upstream.errors import Unreachable
from toolway.v1.backend_pb2 import Backend

# For one address, handshakes included. It leaves room for two lost SYNs, and a call to a host that
# drops packets then moves on to another replica.
CONNECT_SECONDS = 5.0

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError("not an http or https URL")
        self.scheme = parts.scheme
        self.host = parts.hostname.encode("idna").decode()
        self.port = parts.port or _DEFAULT_PORTS[parts.scheme]
        name = f"[{self.host}]" if ":" in self.host else self.host
        self.authority = f"{name}:{self.port}"
        self.host_header = name if self.port == _DEFAULT_PORTS[self.scheme] else self.authority
        self.authorization = _basic(parts)


def _basic(parts: SplitResult) -> str:
    if parts.username is None:
        return ""
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


def same_origin(url: str, other: str) -> bool:
    try:
        one, two = Origin(url), Origin(other)
    except ValueError:
        return False
    return (one.scheme, one.authority) == (two.scheme, two.authority)


def proxy_for(origin: Origin) -> Origin | None:
    """Reads HTTP_PROXY, HTTPS_PROXY and NO_PROXY as Go does, since Kubernetes users write them for it."""
    url = _variable(f"{origin.scheme}_proxy")
    exempt = ["localhost", "127.0.0.0/8", "::1", *_variable("no_proxy").lower().replace(",", " ").split()]
    if not url or any(_covers(entry, origin) for entry in exempt):
        return None
    return Origin(url if "://" in url else f"http://{url}")


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _covers(entry: str, origin: Origin) -> bool:
    try:
        return ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        suffix = "." + entry.lstrip("*.")
        return entry == "*" or f".{origin.host}".endswith(suffix) or f".{origin.authority}".endswith(suffix)


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


def _is_link_local(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return bool((getattr(parsed, "ipv4_mapped", None) or parsed).is_link_local)


@functools.cache
def _system_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Dialer:
    def __init__(self, config: Backend) -> None:
        self._tls_config = config.tls
        # The addresses then come from the document, which must not lead to a cloud's metadata service.
        self._untrusted = bool(config.openapi) and not config.urls

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        ca, cert, key = self._tls_config.ca.value, self._tls_config.cert.value, self._tls_config.key.value
        if not (ca or cert):
            return _system_tls()
        context = ssl.create_default_context(cadata=ca.encode("ascii", "ignore").decode() or None)
        if cert:
            # OpenSSL takes a key only from a file.
            with tempfile.NamedTemporaryFile() as pem:
                pem.write(f"{cert}\n{key}".encode())
                pem.flush()
                context.load_cert_chain(pem.name, password="")
        return context

    async def dial(self, origin: Origin, proxy: Origin | None, new: Callable[[], Connection]) -> Connection:
        try:
            return await self._first_that_answers(origin, proxy, new)
        except ssl.SSLCertVerificationError as error:
            reason = f"its certificate is not trusted ({error.verify_message.partition(',')[0]})"
        except ssl.SSLError as error:
            reason = f"TLS failed ({error.reason or 'a certificate or key in `tls` is not valid PEM'})"
        except socket.gaierror:
            reason = "its host name does not resolve"
        except TimeoutError:
            reason = f"no connection within {CONNECT_SECONDS:g} s"
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno else "the connection was closed"
        except BackendError as error:
            reason = str(error)
        raise Unreachable(f"The backend cannot be reached: {reason}", sent=False)

    async def _first_that_answers(
        self, origin: Origin, proxy: Origin | None, new: Callable[[], Connection]
    ) -> Connection:
        hop = proxy or origin
        async with asyncio.timeout(CONNECT_SECONDS):
            *others, last = addresses = await resolve(hop.host, hop.port)
        if self._untrusted and not proxy and any(map(_is_link_local, addresses)):
            raise BackendError("its document names a link-local address", sent=False)
        for address in others:
            try:
                return await self._connect(address, origin, proxy, new)
            except ssl.SSLError:
                raise
            except OSError:
                continue
        return await self._connect(last, origin, proxy, new)

    async def _connect(
        self, address: str, origin: Origin, proxy: Origin | None, new: Callable[[], Connection]
    ) -> Connection:
        hop = proxy or origin
        tls = None if hop.scheme == "http" else _system_tls() if proxy else self._tls
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.get_running_loop().create_connection(
                new, address, hop.port, ssl=tls, server_hostname=hop.host if tls else None
            )
            try:
                if proxy and origin.scheme == "https":
                    await self._tunnel(connection, origin, proxy)
            except BaseException:
                connection.abort()
                raise
        # A silent stream must not hide a peer that has vanished.
        connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    async def _tunnel(self, connection: Connection, origin: Origin, proxy: Origin) -> None:
        head = f"CONNECT {origin.authority} HTTP/1.1\r\nHost: {origin.authority}\r\n"
        if proxy.authorization:
            head += f"Proxy-Authorization: {proxy.authorization}\r\n"
        response = await connection.send("CONNECT", "", f"{head}\r\n".encode())
        if response.status != 200:
            raise BackendError(f"the proxy answered with HTTP status {response.status}", sent=False)
        secured = await connection.loop.start_tls(
            connection.transport, connection, self._tls, server_hostname=origin.host
        )
        connection.transport = cast(asyncio.Transport, secured)
