"""How a backend's origin is reached: TLS, a proxy from the environment, and which addresses are allowed."""

import asyncio
import functools
import os
import re
import socket
import ssl

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

from dataplane.backends.transport.errors import Unreachable
from dataplane.errors import BackendError
from toolway.net.addresses import is_link_local
from toolway.net.headers import basic_authorization
from toolway.net.tls import backend_context
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import (
    ERROR_KIND_CONNECT,
    ERROR_KIND_DNS,
    ERROR_KIND_FORBIDDEN_ADDRESS,
    ERROR_KIND_PROXY,
    ERROR_KIND_TLS,
)

# Leaves room for two lost SYNs. A call to a host that drops packets then moves on to another replica.
CONNECT_SECONDS = 5.0

_ANNOUNCES_BODY = re.compile(rb"\n(content-length: *[1-9]|transfer-encoding:)", re.IGNORECASE)
_TIMEOUT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, ceil_threshold=60)


def basic_auth(url: URL) -> str:
    """The header value for a URL's user and password, or "" if it has none."""
    pair = f"{url.user or ''}:{url.password or ''}"
    return basic_authorization(pair) if pair != ":" else ""


def _link_local() -> BackendError:
    return Unreachable(
        "The backend leads to a link-local address, which is refused",
        sent=False,
        kind=ERROR_KIND_FORBIDDEN_ADDRESS,
    )


class _GuardedResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that are then connected to, so a name cannot change in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        if any(is_link_local(entry["host"]) for entry in found):
            raise _link_local()
        return found


class _Handler(ResponseHandler):
    """Many frameworks send a body with a 204. The parser would fail that reply, or the next one."""

    def data_received(self, data: bytes) -> None:
        if data[8:12] == b" 204" and (self._payload is None or self._payload.is_eof()):
            head, end, rest = data.partition(b"\r\n\r\n")
            if rest or _ANNOUNCES_BODY.search(head):
                self.force_close()
                data = head + end
        super().data_received(data)


class Dialer:
    def __init__(self, config: Backend) -> None:
        self._tls = config.tls
        self._closed = False
        self._connector: aiohttp.TCPConnector | None = None
        # Addresses that come from a document or an editor must not lead to a cloud's metadata service.
        self._guarded = config.metadata.delegated or (bool(config.openapi) and not config.urls)

    def _new_connector(self) -> aiohttp.TCPConnector:
        if self._closed:
            raise BackendError("The backend was removed or changed", sent=False)
        # `max_calls` bounds the calls, and so the connections. Streams must not queue behind them.
        connector = self._connector = aiohttp.TCPConnector(
            limit=0,
            # True stands for aiohttp's shared context, which trusts the system's authorities.
            ssl=backend_context(self._tls) if self._tls.ca.value or self._tls.cert.value else True,
            resolver=_GuardedResolver() if self._guarded else aiohttp.ThreadedResolver(),
        )
        connector._factory = functools.partial(_Handler, loop=asyncio.get_running_loop())  # type: ignore[assignment]
        return connector

    def route(self, origin: URL, proxy: URL | None) -> aiohttp.ClientRequest:
        """What the connector needs to know of every request to an origin."""
        if self._guarded and is_link_local(origin.raw_host or ""):
            raise _link_local()
        return aiohttp.ClientRequest("GET", origin.origin(), proxy=proxy, loop=asyncio.get_running_loop())

    async def connect(self, route: aiohttp.ClientRequest) -> Connection:
        """A new connection. The error names no address, since it reaches the caller."""
        try:
            return await (self._connector or self._new_connector()).connect(route, [], _TIMEOUT)
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "").partition(",")[0]
            kind, reason = ERROR_KIND_TLS, f"its certificate is not trusted ({cause})"
        except aiohttp.ClientSSLError as error:
            kind, reason = ERROR_KIND_TLS, f"TLS failed ({getattr(error.os_error, 'reason', 'unknown')})"
        except ssl.SSLError:
            kind, reason = ERROR_KIND_TLS, "a certificate or key in its `tls` is not valid"
        except aiohttp.ClientConnectorDNSError:
            kind, reason = ERROR_KIND_DNS, "its host name does not resolve"
        except aiohttp.ClientHttpProxyError as error:
            kind, reason = ERROR_KIND_PROXY, f"the proxy answered with HTTP status {error.status}"
        except TimeoutError:
            kind, reason = ERROR_KIND_CONNECT, f"no connection within {CONNECT_SECONDS:g} s"
        except (OSError, aiohttp.ClientError) as error:
            number = getattr(error, "errno", None)
            kind = ERROR_KIND_CONNECT
            reason = os.strerror(number).lower() if number else "the connection failed"
        raise Unreachable(f"The backend cannot be reached: {reason}", sent=False, kind=kind)

    async def close(self) -> None:
        self._closed = True
        connector, self._connector = self._connector, None
        if connector:
            await connector.close(abort_ssl=True)
