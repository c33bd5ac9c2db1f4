"""Sign-ins in the store, outside config versions.

Ending a sign-in deletes its record, which stops its refresh token, and leaves a mark for as long as one of
its access tokens could live. Every control plane follows those marks and passes them to its workers.
"""

import asyncio
import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from controlplane.signals import Signal
from controlplane.store import MAX_OPERATIONS, Conflict, Entry, Store, follow, write_unless_changed
from toolway.identity.claims import CLOCK_SKEW_SECONDS
from toolway.v1.sign_in_pb2 import StoredSignIn

PREFIX = "sign-ins/"
ENDED_PREFIX = "ended-sign-ins/"
# No access token lives longer, so neither need the mark of an ended sign-in.
LONGEST_TOKEN_SECONDS = 3600
# Bounds what one user can put in the store. A further sign-in ends the one that is nearest its expiry.
MAX_PER_SUBJECT = 100


class Record(NamedTuple):
    stored: StoredSignIn
    revision: int


def new_id(subject: str) -> str:
    return _id_prefix(subject) + secrets.token_hex(6)


def _id_prefix(subject: str) -> str:
    """The ids of one subject start alike, so that one scan finds them."""
    return hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:10] + "-"


class Records:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self._store, self._clock = store, clock
        # For each ended sign-in, when its last token expires.
        self.ended: dict[str, int] = {}
        self.ended_changed = Signal()

    async def get(self, sign_in: str) -> Record | None:
        """None if it has ended or expired."""
        entry = await self._store.get(PREFIX + sign_in)
        if entry is None:
            return None
        stored = StoredSignIn.FromString(entry.value)
        return Record(stored, entry.revision) if stored.sign_in.expire_time > self._clock() else None

    async def put(self, stored: StoredSignIn, revision: int) -> int:
        """Gives the new revision. Raises Conflict unless the stored record is at `revision`."""
        key, stored.write_id = PREFIX + stored.sign_in.id, os.urandom(8)
        try:
            return await self._store.commit({key: revision}, {key: stored.SerializeToString()})
        except Conflict:
            # After a lost reply from the store, the write that came first was this one.
            if (now := await self.get(stored.sign_in.id)) and now.stored.write_id == stored.write_id:
                return now.revision
            raise

    async def add(self, stored: StoredSignIn) -> None:
        held = sorted(await self.list(stored.sign_in.subject), key=lambda one: -one.sign_in.expire_time)
        await self.end([one.sign_in.id for one in held[MAX_PER_SUBJECT - 1 :]])
        await self.put(stored, 0)

    async def list(self, subject: str = "") -> list[StoredSignIn]:
        """The sign-ins that stand, in the order of their ids."""
        _, entries = await self._store.scan(PREFIX + (subject and _id_prefix(subject)))
        found, now = (StoredSignIn.FromString(entry.value) for entry in entries), self._clock()
        return [
            one for one in found if one.sign_in.expire_time > now and subject in ("", one.sign_in.subject)
        ]

    async def end(self, ids: Sequence[str]) -> None:
        until, step = int(self._clock()) + LONGEST_TOKEN_SECONDS + CLOCK_SKEW_SECONDS, MAX_OPERATIONS // 2
        for batch in (ids[at : at + step] for at in range(0, len(ids), step)):
            marks = {ENDED_PREFIX + one: b"%d" % until for one in batch}
            await self._store.commit({}, marks, [PREFIX + one for one in batch])
            self.ended.update(dict.fromkeys(batch, until))
            self.ended_changed.fire()

    async def follow_ended(self) -> None:
        await follow(self._store, ENDED_PREFIX, self._heard)

    def _heard(self, entries: Sequence[Entry], whole: bool) -> None:
        self.ended.update((e.key.removeprefix(ENDED_PREFIX), int(e.value)) for e in entries if not e.deleted)
        self.ended_changed.fire()

    async def sweep(self) -> None:
        """Deletes the records and marks that have expired."""
        now = self._clock()
        for sign_in in [sign_in for sign_in, until in self.ended.items() if until < now]:
            del self.ended[sign_in]
        over = [entry for entry in (await self._store.scan(ENDED_PREFIX))[1] if int(entry.value) < now]
        for entry in (await self._store.scan(PREFIX))[1]:
            await asyncio.sleep(0)
            if StoredSignIn.FromString(entry.value).sign_in.expire_time < now:
                over.append(entry)
        with contextlib.suppress(Conflict):
            await write_unless_changed(self._store, (entry._replace(deleted=True) for entry in over))
