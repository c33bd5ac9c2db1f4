"""A legacy session id: a sealed token that any worker can read. It is never authentication."""

import base64
from typing import NamedTuple, TypeVar

import msgspec

from dataplane.protocol.exchange import ClientProfile
from toolway.secrets.sealing import BadSeal, KeyRing

_PURPOSE = b"session id"

T = TypeVar("T")


class Owner(NamedTuple):
    """A worker. Its id differs at every start, so a successor at the same address is another one."""

    id: str
    address: str


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    """Clients keep these across upgrades: add fields at the end, with defaults."""

    id: str
    subject: str
    endpoint: str
    client: ClientProfile
    first_owner: Owner
    # A digest of the first owner's labels. Only workers with the same may take the session over.
    pool: str
    # Seconds since the epoch.
    created: int
    # The session is an HTTP+SSE connection, and ends with it.
    connection: bool = False


def seal_token(keys: KeyRing, value: object, purpose: bytes) -> str:
    return base64.urlsafe_b64encode(keys.seal(msgspec.json.encode(value), purpose)).rstrip(b"=").decode()


def open_token(keys: KeyRing, token: bytes, purpose: bytes, kind: type[T]) -> T:
    try:
        blob = base64.b64decode(token + b"=" * (-len(token) % 4), b"-_", validate=True)
    except ValueError:
        raise BadSeal("not base64") from None
    return msgspec.json.decode(keys.open(blob, purpose), type=kind)


def seal_ticket(keys: KeyRing, ticket: Ticket) -> str:
    return seal_token(keys, ticket, _PURPOSE)


def open_ticket(keys: KeyRing, token: bytes) -> Ticket:
    return open_token(keys, token, _PURPOSE, Ticket)
