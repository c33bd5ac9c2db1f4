"""Takes a credential from a browser into the store, once for each link.

Each user has one pending record for each backend. It holds the credential until its code is confirmed, and
lists the links that were used. The store keeps it for as long as any of those could be opened.

The code is derived from the `proof` of a visit, which is what only that browser sent: its authorization code,
or its secret. A reloaded page sends the same proof, and so is shown the same code.
"""

import contextlib
import hashlib
import hmac
import re
from dataclasses import dataclass

from msgspec.structs import replace

from dataplane.credentials.connect.links import Link, Links
from dataplane.credentials.grants import Grants, Key, Outdated
from toolway.oauth.per_user import Grant

# Without letters that are easily misread. Twelve of them are 59 bits, too many to guess in ten minutes.
_CODE_LETTERS = "23456789ABCDEFGHJKMNPQRSTVWXYZ"
_CODE_GROUPS, _GROUP_LETTERS = 3, 4


class LinkUsed(Exception):
    """Another visit has used the link."""


@dataclass(frozen=True)
class HandedIn:
    # What the subject must still confirm. Empty once the account is connected.
    code: str


class Handover:
    """Its methods raise BackendError if the store does not answer."""

    def __init__(self, grants: Grants, links: Links) -> None:
        self._grants, self._links = grants, links

    async def earlier(self, link: Link, proof: str) -> HandedIn | None:
        """What came of this same visit before, or None if the link is unused. Raises LinkUsed."""
        return await self._earlier(link, proof, (await self._grants.get(link.key, pending=True)).grant)

    async def hand_in(self, link: Link, proof: str, grant: Grant) -> HandedIn:
        """Raises LinkUsed."""
        code = _code(grant, proof)
        while True:
            held = await self._grants.get(link.key, pending=True)
            if earlier := await self._earlier(link, proof, held.grant):
                return earlier
            used, now = held.grant.used_links if held.grant else {}, self._links.clock()
            used = {other: until for other, until in used.items() if now < until}
            pending = replace(grant, code=_hash_of(code), used_links=used | {link.id: self._links.deadline()})
            with contextlib.suppress(Outdated):
                record = _confirmed(pending) if link.by_sign_in else pending
                await self._grants.put(link.key, record, held.revision, pending=True)
                break
        if not link.by_sign_in:
            return HandedIn(code)
        await self._grants.replace(link.key, grant)
        return HandedIn("")

    async def confirm(self, key: Key, code: str) -> bool:
        """Puts the pending credential to use, if this is its code."""
        held = await self._grants.get(key, pending=True)
        pending = held.grant
        if not (pending and pending.token and hmac.compare_digest(pending.code, _hash_of(code))):
            return False
        await self._grants.replace(key, replace(pending, code=b"", used_links={}))
        with contextlib.suppress(Outdated):
            await self._grants.put(key, _confirmed(pending), held.revision, pending=True)
        return True

    async def _earlier(self, link: Link, proof: str, pending: Grant | None) -> HandedIn | None:
        if pending is None or link.id not in pending.used_links:
            return None
        code = _code(pending, proof)
        if proof and hmac.compare_digest(pending.code, _hash_of(code)):
            if pending.token:
                return HandedIn(code)
            if (current := (await self._grants.get(link.key)).grant) and current.id == pending.id:
                return HandedIn("")
        raise LinkUsed


def _confirmed(pending: Grant) -> Grant:
    return Grant(id=pending.id, token="", origins=[], code=pending.code, used_links=pending.used_links)


def _code(grant: Grant, proof: str) -> str:
    """The grant's id is random and never leaves the gateway, so the proof alone does not give the code."""
    number, letters = int.from_bytes(hmac.digest(grant.id.encode(), proof.encode(), "sha256")), ""
    for _ in range(_CODE_GROUPS * _GROUP_LETTERS):
        number, at = divmod(number, len(_CODE_LETTERS))
        letters += _CODE_LETTERS[at]
    return "-".join(letters[at : at + _GROUP_LETTERS] for at in range(0, len(letters), _GROUP_LETTERS))


def _hash_of(code: str) -> bytes:
    return hashlib.sha256(re.sub("[^0-9A-Z]", "", code.upper()).encode()).digest()
