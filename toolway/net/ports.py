"""Listening addresses, and the sockets that worker processes share."""

import errno
import ipaddress
import re
import socket
import sys
from typing import NamedTuple

from toolway.errors import UserError
from toolway.options import Tls

# Connections that may wait for one worker, also while it restarts. The kernel may cap it lower.
BACKLOG = 4096

_ADDRESS = re.compile(r"(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})", re.ASCII)

# How long a caller without a token may take to open a connection or to send a request.
STRANGER_SECONDS = 10


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """A bare port means loopback."""
        found = _ADDRESS.fullmatch(text.strip())
        if not found or int(found[3]) > 65535:
            raise UserError(f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:8400.")
        return cls(found[1] or found[2] or "127.0.0.1", int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_tls(address: Address, tls: Tls, purpose: str) -> None:
    """For a port that carries tokens or secrets."""
    if not (tls.cert or tls.plaintext or is_loopback(address.host)):
        raise UserError(
            f"{address}, for {purpose}, is reachable from other machines, so it needs TLS. Give --tls-cert "
            "and --tls-key, or --plaintext if the network encrypts for it."
        )


def shifted(text: str, by: int) -> str:
    """The address `by` ports further on. One with no fixed port stays as it is."""
    host, colon, port = text.rpartition(":")
    return f"{host}:{int(port) + by}" if colon and port.isdecimal() and int(port) else text


def bind(address: Address, purpose: str, *, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=shared)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(
                f"Port {address.port} on {address.host}, for {purpose}, is in use. "
                "Stop what holds it, or choose another with --listen."
            ) from None
        raise UserError(f"Cannot listen on {address}, for {purpose}: {error}") from None


def worker_sockets(address: Address, count: int) -> list[socket.socket]:
    """One listening socket for each worker, all on the same port.

    Linux spreads connections evenly over sockets that share a port, whereas one socket read by
    several processes favours whichever woke last. Other systems only offer the second way.
    """
    if address.port == 0:
        raise UserError("Workers need a fixed port to listen on, not 0.")
    # Bound alone first: a shared bind would quietly join another gateway on this port.
    alone = bind(address, "MCP")
    if count == 1 or sys.platform != "linux":
        return [alone] * count
    alone.close()
    return [bind(address, "MCP", shared=True) for _ in range(count)]
