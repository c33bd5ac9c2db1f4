"""Requests for approval in the store. They lie outside config versions, and no backup holds them."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import NamedTuple

from controlplane.errors import Exhausted
from controlplane.state.repository import Repository
from controlplane.state.version import State
from controlplane.store import Entry, write_unless_changed
from toolway.cooperative import paced
from toolway.secrets.sealing import BadSeal
from toolway.secrets.worker_tokens import id_prefix
from toolway.v1.approvals_pb2 import ApprovalClaim, ApprovalRequest, StoredApprovalRequest

PREFIX = "approvals/"
# Bounds what one caller can put in the store, and before approvers.
MAX_PER_CALLER = 50
# The same for the holders of a worker token, who can name any caller.
MAX_PER_SITE = 250
# A request's key and its id both start with this much of a hash of its caller, so one scan finds either.
CALLER_CHARACTERS = 10


class Record(NamedTuple):
    key: str
    stored: StoredApprovalRequest
    revision: int

    @property
    def request(self) -> ApprovalRequest:
        return self.stored.request


def new_id(key: str) -> str:
    return key.removeprefix(PREFIX)[:CALLER_CHARACTERS] + secrets.token_hex(4)


def _caller_hash(subject: str, edge: str) -> str:
    """Under each worker token a caller counts as another, so that no site can use up their allowance."""
    return hashlib.sha256(f"{id_prefix(edge)}{subject}".encode()).hexdigest()[:CALLER_CHARACTERS]


class Records:
    """A record that has expired counts as absent, and so does one that no longer opens."""

    def __init__(self, config: Repository, clock: Callable[[], float]) -> None:
        self._config, self._store, self._clock = config, config.store, clock

    def key_of(self, claim: ApprovalClaim, edge: str) -> str:
        """The hash has a key, so that a reader of the store cannot test guesses of the arguments."""
        asked = claim.request
        call = ApprovalRequest(
            subject=asked.subject, trial=asked.trial, tool=asked.tool, arguments=asked.arguments
        )
        call.needs.extend(ApprovalRequest.Need(fingerprint=need.fingerprint) for need in asked.needs)
        bound = ApprovalClaim(request=call, tool_fingerprint=claim.tool_fingerprint)
        text = b"approval/" + bound.SerializeToString(deterministic=True)
        # The oldest data key outlives every rotation.
        digest = hmac.digest(self._config.state.keys.data[-1], text, "sha256")
        return f"{PREFIX}{_caller_hash(asked.subject, edge)}/{id_prefix(edge)}{digest.hex()}"

    async def get(self, key: str) -> tuple[Record | None, int]:
        """The record, and the revision that a write to its key must expect."""
        entry = await self._store.get(key)
        return (self._open(entry, await self._config.latest()), entry.revision) if entry else (None, 0)

    async def find(self, request_id: str) -> Record | None:
        held = await self._scan(f"{PREFIX}{request_id[:CALLER_CHARACTERS]}/")
        return next((record for _, record in held if record and record.request.id == request_id), None)

    async def all(self) -> list[Record]:
        """In the order of their keys."""
        return [record for _, record in await self._scan(PREFIX) if record]

    async def put(self, record: Record) -> None:
        """Raises Conflict unless the key is still at the record's revision."""
        await self._store.commit({record.key: record.revision}, {record.key: self._sealed(record)})

    async def make_room(self, key: str, edge: str) -> None:
        """For a new request. Raises Exhausted if the key's caller, or the site that asks, has too many."""
        await self._make_room(key, key[: key.rindex("/") + 1], "", MAX_PER_CALLER, "caller")
        if edge:
            await self._make_room(key, PREFIX, f"/{id_prefix(edge)}", MAX_PER_SITE, "site")

    async def _make_room(self, key: str, folder: str, mark: str, most: int, who: str) -> None:
        """Counts the other requests in `folder` whose keys hold `mark`."""
        _, listed = await self._store.scan(folder, keys_only=True)
        if sum(mark in entry.key for entry in listed) < most:
            return
        held = [each for each in await self._scan(folder) if each[0].key != key and mark in each[0].key]
        over = [entry for entry, record in held if not record or record.stored.spent_by]
        await write_unless_changed(self._store, (entry._replace(deleted=True) for entry in over))
        if len(held) - len(over) >= most:
            raise Exhausted(
                f"The {who} has {most} requests for approval already, and may have no more. "
                "A request stops counting once its call has run, or it has expired."
            )

    async def sweep(self) -> None:
        """Deletes what has expired, and seals under the current key what an older one sealed."""
        changes = []
        for entry, record in await self._scan(PREFIX):
            if record is None:
                changes.append(entry._replace(deleted=True))
            elif not self._config.state.ring.is_current(entry.value):
                changes.append(entry._replace(value=self._sealed(record)))
        await write_unless_changed(self._store, changes)

    async def _scan(self, prefix: str) -> list[tuple[Entry, Record | None]]:
        _, entries = await self._store.scan(prefix)
        # The config is read after the records, so that it holds a key that another control plane just made.
        state = await self._config.latest()
        return [(entry, self._open(entry, state)) async for entry in paced(entries)]

    def _open(self, entry: Entry, state: State) -> Record | None:
        try:
            stored = StoredApprovalRequest.FromString(
                state.ring.open(entry.value, _purpose(state, entry.key))
            )
        except BadSeal:
            return None
        is_live = stored.request.expire_time.ToMilliseconds() > self._clock() * 1000
        return Record(entry.key, stored, entry.revision) if is_live else None

    def _sealed(self, record: Record) -> bytes:
        state = self._config.state
        return state.ring.seal(record.stored.SerializeToString(), _purpose(state, record.key))


def _purpose(state: State, key: str) -> bytes:
    """A record opens only under its own key, and so cannot be moved to another call.

    A store that is found to have gone back in time gets a new id, which voids the approvals in it.
    """
    return f"{state.root.store_id}/{key}".encode()
