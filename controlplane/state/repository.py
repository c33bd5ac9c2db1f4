"""The config in the store: follows it, and changes it by swapping one root."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable

import anyio

from controlplane.errors import Aborted
from controlplane.signals import Signal
from controlplane.state import blobs
from controlplane.state.vault import Vault, rotated
from controlplane.state.version import FORMAT, Draft, State, load_catalogs, load_tables, parse_root
from controlplane.store import REWATCH_SECONDS, Conflict, Entry, Store, Unavailable, follow
from toolway.cluster.config_version import ConfigVersion
from toolway.v1.stored_pb2 import Keys, Root

log = logging.getLogger(__name__)

ROOT = "config/root"
# More writes than other control planes can make while one reply from the store is overdue.
WRITE_IDS_KEPT = 256
# How often a change is worked out again because others changed the same resources first.
MAX_ATTEMPTS = 50
# A draft with more records is encoded in a thread.
INLINE_RECORDS = 200
# A version costs every service work in proportion to all backends. So after one group of changes, the next
# gathers for this long for each backend, up to the second value, unless it is full before.
GATHER_SECONDS_PER_BACKEND = 0.002
MAX_GATHER_SECONDS = 2
FULL_GROUP = 100


class LostConfig(Unavailable):
    """The store was emptied while this control plane ran."""


class Repository:
    def __init__(
        self,
        store: Store,
        vault: Vault,
    ) -> None:
        self.store = store
        self.vault = vault
        self.state = State()
        self.changed = Signal()
        # Held while the root is read and adopted, or written. So states are adopted in the store's order.
        self._lock = asyncio.Lock()
        # The drafts that wait to share a version. Each has the state that holds it, once there is one.
        self._gathered: dict[Draft, State | None] = {}
        self._next_group = 0.0

    async def run(self) -> None:
        due = asyncio.Event()

        def notice(entries: list[Entry], whole: bool) -> None:
            if whole or entries[-1].revision != self.state.revision:
                due.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, self.store, ROOT, notice)
            while True:
                await due.wait()
                due.clear()
                try:
                    await self.latest()
                except Unavailable:
                    await asyncio.sleep(REWATCH_SECONDS)
                    due.set()

    async def latest(self) -> State:
        """A state that holds every write acknowledged so far, by any control plane."""
        if self._is_current(await self.store.get(ROOT)):
            return self.state
        async with self._lock:
            return await self._catch_up()

    async def change(
        self, edit: Callable[[Draft], Awaitable[None]], dry_run: bool = False, grouped: bool = False
    ) -> tuple[Draft, State]:
        """Store what `edit` puts in a draft, all or nothing, and give the draft and the state after it.

        `edit` may be slow and holds up no other change. It runs again if its draft no longer fits.
        A `grouped` change may wait a moment to share a version with others. Its draft has only records and
        blobs, and must not read what another grouped change writes.
        """
        for attempt in range(MAX_ATTEMPTS):
            draft = Draft(await self.latest())
            await edit(draft)
            if not (draft.records or draft.keys or draft.followed_source):
                return draft, draft.base
            if dry_run:
                return draft, (await _onto(draft, draft.base))[0]
            await blobs.write(self.store, draft.new_blobs())
            if state := await (self._commit_in_group(draft) if grouped else self._commit(draft)):
                return draft, state
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise Aborted("Other changes to the same resources kept coming first. Try again.")

    async def replace(self, state: State, over: State) -> State:
        """Make `state`, whose blobs are stored, the config of a new store, if `over` is still current."""
        async with self._lock:
            if not await self._swap(self._renamed(state), over.revision):
                raise Aborted("The config changed meanwhile. Try again.")
            return self.state

    async def outrun(self, version: ConfigVersion) -> None:
        """Make sure that a member which serves `version` takes the current state as newer, or the same."""

        def is_ahead(state: State) -> bool:
            return version.store == state.version.store and state.version.is_behind(version)

        if version.store and self.state.version.is_behind(version):
            await self.latest()
            async with self._lock:
                while is_ahead(self.state):
                    await self._note_restore(self.state)

    async def _commit(self, draft: Draft) -> State | None:
        async with self._lock:
            while draft.fits(self.state):
                if after := await self._write(draft):
                    return after
        return None

    async def _commit_in_group(self, draft: Draft) -> State | None:
        """Whichever draft of a group first holds the lock writes them all."""
        gathered = self._gathered
        gathered[draft] = None
        try:
            await self.changed.until(
                lambda: gathered[draft] or len(gathered) >= FULL_GROUP, self._next_group - time.monotonic()
            )
            async with self._lock:
                while not gathered[draft] and draft.fits(self.state):
                    # The others must learn the outcome even if this caller is cancelled.
                    with anyio.CancelScope(shield=True):
                        await self._write_group()
            return gathered[draft]
        finally:
            del gathered[draft]

    async def _write_group(self) -> None:
        merged, group = Draft(self.state), []
        for draft, written in self._gathered.items():
            if not written and merged.records.keys().isdisjoint(draft.records) and draft.fits(self.state):
                merged.records |= draft.records
                merged.blobs |= draft.blobs
                group.append(draft)
        if after := await self._write(merged):
            self._gathered.update((draft, after) for draft in group if draft in self._gathered)
            pause = min(GATHER_SECONDS_PER_BACKEND * len(after.backends), MAX_GATHER_SECONDS)
            self._next_group = time.monotonic() + pause

    async def _write(self, draft: Draft) -> State | None:
        """The state after a draft that fits the current one. None if another control plane came first."""
        after, shards = await _onto(draft, self.state)
        if draft.keys:
            self.vault.lock(after.root, draft.keys)
        await blobs.write(self.store, shards)
        return after if await self._swap(after, self.state.revision) else None

    async def _swap(self, state: State, over: int) -> bool:
        """Write `state`'s root if the stored one is at revision `over`. Either way, the latest is adopted."""
        write_id = random.getrandbits(64)
        state.root.write_ids[:] = [write_id, *self.state.root.write_ids][:WRITE_IDS_KEPT]
        try:
            revision = await self.store.commit({ROOT: over}, {ROOT: state.root.SerializeToString()})
        except Conflict:
            return write_id in (await self._catch_up()).root.write_ids
        self._adopt(dataclasses.replace(state, revision=revision))
        return True

    def _is_current(self, entry: Entry | None) -> bool:
        return entry is not None and (entry.revision, entry.value) == (
            self.state.revision,
            self.state.root.SerializeToString(),
        )

    async def _catch_up(self) -> State:
        entry = await self.store.get(ROOT)
        if entry is None:
            await self._start_empty()
        elif not self._is_current(entry):
            before, root = self.state, parse_root(entry.value)
            keys = self.vault.unlock(root)
            state = await load_tables(root, before, functools.partial(blobs.read, self.store))
            state = await load_catalogs(state, self._read_catalog)
            state = dataclasses.replace(state, keys=keys, revision=entry.revision)
            if root.store_id == before.root.store_id and root.number <= before.root.number:
                await self._note_restore(state)
            else:
                self._adopt(state)
        return self.state

    async def _start_empty(self) -> None:
        if self.state.revision:
            # Serving an empty config would cut off every caller, so wait for an operator instead.
            raise LostConfig("it has lost its config. Restore a backup, or restart the control plane")
        empty = State(root=Root(format=FORMAT))
        state, manifest = Draft(empty, keys=rotated(Keys())).onto(empty)
        await blobs.write(self.store, manifest)
        await self._swap(self._renamed(state), 0)

    async def _note_restore(self, state: State) -> None:
        """The store went back in time. Under a new identity its version numbers cannot be mistaken."""
        renamed = self._renamed(state)
        with contextlib.suppress(Conflict):
            await self.store.commit({ROOT: state.revision}, {ROOT: renamed.root.SerializeToString()})
            log.warning(
                "The store was restored to version %s, and goes on as %s", state.version, renamed.version
            )
        await self._catch_up()

    def _renamed(self, state: State) -> State:
        root = Root()
        root.CopyFrom(state.root)
        root.store_id = secrets.token_hex(4)
        if not root.keys:
            self.vault.lock(root, state.keys)
        return dataclasses.replace(state, root=root)

    async def _read_catalog(self, digest: str) -> bytes:
        try:
            return await blobs.read(self.store, digest)
        except blobs.MissingBlob as error:
            log.error("%s", error)
            return b""

    def _adopt(self, state: State) -> None:
        self.state = state
        self.changed.fire()


async def _onto(draft: Draft, state: State) -> tuple[State, dict[str, bytes]]:
    def build() -> tuple[State, dict[str, bytes]]:
        after, shards = draft.onto(state)
        draft.check(after)
        return after, shards

    return await asyncio.to_thread(build) if len(draft.records) > INLINE_RECORDS else build()
