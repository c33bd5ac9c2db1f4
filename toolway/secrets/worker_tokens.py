"""The form of an edge worker's token, and the keys that its holder gets."""

import secrets
from collections.abc import Iterable

from toolway.secrets.sealing import derive

PREFIX = "twe."


def new_token(name: str) -> str:
    return f"{PREFIX}{name}.{secrets.token_hex(6)}.{secrets.token_urlsafe(32)}"


def edge_of(token: str) -> str:
    """The id of a worker token, which its holders carry as `Member.edge`. Empty for any other token."""
    return token.removeprefix(PREFIX).rpartition(".")[0] if token.startswith(PREFIX) else ""


def name_of(edge: str) -> str:
    return edge.partition(".")[0]


def id_prefix(edge: str) -> str:
    """Starts the member id of each holder of a token, so that none can take another worker's id."""
    return f"{edge}." if edge else ""


def edge_keys(sealing_keys: Iterable[bytes], edge: str) -> list[bytes]:
    """One token's sealing keys. They reveal nothing of the cluster's own, or of another token's."""
    return [derive(key, f"edge/{edge}".encode()) for key in sealing_keys]
