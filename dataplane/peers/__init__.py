"""Passes requests between workers."""

from typing import NamedTuple


class Peer(NamedTuple):
    """A worker. Its id differs at every start, so a successor at the same address is another one."""

    id: str
    address: str


class Elsewhere(Exception):
    """Another worker must serve this request. It is raised before the request has had any effect."""

    def __init__(self, owner: Peer) -> None:
        self.owner = owner
