"""What the services agree on about a member of the cluster."""

import socket
from collections.abc import Set

from toolway.net.ports import Address
from toolway.v1.backend_pb2 import Backend

# Owns the identity and policy that `up` makes for a new gateway, which give way to any file.
DEFAULT_IDENTITY_SOURCE = "toolway up"


def is_offered(backend: Backend, labels: Set[tuple[str, str]], allow_commands: bool) -> bool:
    """Whether a worker with these labels and this flag gets the backend."""
    return (allow_commands or not backend.command) and all(
        label in labels for label in backend.workers.items()
    )


def advertised(listen: str, port: int, advertise: str | None) -> str:
    """Where others reach a listener that is bound to `port`. `advertise` is a host, or a host and port."""
    if advertise:
        host, _, given = advertise.rpartition(":")
        if given.isdigit() and (host.endswith("]") or (host and ":" not in host)):
            return advertise
    host = advertise.strip("[]") if advertise else Address.parse(listen).host
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return str(Address(host, port))
