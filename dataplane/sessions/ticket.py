"""A legacy session id: a sealed token that any worker can read. It is never authentication."""

import msgspec

from dataplane.peers import Peer
from dataplane.protocol.exchange import ClientProfile
from toolway.secrets.sealing import KeyRing, open_token, seal_token

_PURPOSE = b"session id"


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    """Clients keep these across upgrades: add fields at the end, with defaults."""

    id: str
    subject: str
    endpoint: str
    client: ClientProfile
    first_owner: Peer
    # A digest of the first owner's labels. Only workers with the same may take the session over.
    pool: str
    # Seconds since the epoch.
    created: int
    # The session is an HTTP+SSE connection, and ends with it.
    connection: bool = False


def seal_ticket(keys: KeyRing, ticket: Ticket) -> str:
    return seal_token(keys, ticket, _PURPOSE)


def open_ticket(keys: KeyRing, token: bytes) -> Ticket:
    return open_token(keys, token, _PURPOSE, Ticket)
