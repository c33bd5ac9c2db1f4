"""What the services agree on about a member of the cluster."""

import socket
from typing import NamedTuple

from toolway.net.ports import Address
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import Member

# Owns the identity and policy that `up` makes for a new gateway, which give way to any file.
DEFAULT_IDENTITY_SOURCE = "toolway up"


class Placement(NamedTuple):
    """All that decides which backends a worker gets."""

    labels: frozenset[tuple[str, str]]
    allow_commands: bool
    # The id of its worker token, if it holds one.
    edge: str = ""

    @classmethod
    def of(cls, member: Member) -> "Placement":
        return cls(frozenset(member.labels.items()), member.allow_commands, member.edge)

    def serves(self, backend: Backend) -> bool:
        """Whether the worker calls the backend itself, and so gets its secrets."""
        if (backend.command and not self.allow_commands) or (self.edge and not backend.workers):
            return False
        return self.labels.issuperset(backend.workers.items())

    def relays(self, backend: Backend) -> bool:
        """Whether the worker offers the backend by passing its calls to an edge worker."""
        return backend.relay and not self.edge and not self.serves(backend)

    def offers(self, backend: Backend) -> bool:
        return self.serves(backend) or self.relays(backend)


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
