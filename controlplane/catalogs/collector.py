"""Deletes the blobs that no version of the config has needed for an hour, and that no rollback may need.

Each collection leaves a mark: the store's revision and the manifest at that time. The next deletes the chunks
that are older than the mark and that neither that manifest nor the current one needs. A writer rewrites every
blob that it starts to need, which makes the blob newer than any mark, so collection cannot race with it.
"""

import asyncio
import contextlib
import functools
import time

from controlplane.catalogs.refresher import OUTCOMES
from controlplane.state import blobs, undo
from controlplane.state.repository import Repository
from controlplane.state.version import load_tables
from controlplane.store import Conflict, Unavailable, write_unless_changed
from toolway.cluster.timings import Timings
from toolway.v1.stored_pb2 import CollectionMark, Root

MARK = "collection/mark"
# Far longer than any apply or read of an older version takes.
GRACE_SECONDS = 3600


async def run(config: Repository, timings: Timings) -> None:
    await asyncio.sleep(timings.collection[0])
    while True:
        with contextlib.suppress(Unavailable):
            await collect(config, time.time())
        await asyncio.sleep(timings.collection[1])


async def collect(config: Repository, now: float) -> None:
    store = config.store
    entry = await store.get(MARK)
    mark = CollectionMark.FromString(entry.value if entry else b"")
    if now - mark.time < GRACE_SECONDS:
        return
    revision, chunks = await store.scan(blobs.PREFIX, keys_only=True)
    _, outcomes = await store.scan(OUTCOMES, keys_only=True)
    state = await config.latest()
    needed = state.blobs | await undo.needed_blobs(store, state)
    with contextlib.suppress(blobs.MissingBlob):
        needed |= (
            await load_tables(Root(manifest=mark.manifest), state, functools.partial(blobs.read, store))
        ).blobs
    unused = [c for c in chunks if c.revision <= mark.revision and blobs.digest_in(c.key) not in needed]
    unused += [outcome for outcome in outcomes if outcome.key.removeprefix(OUTCOMES) not in state.backends]
    after = CollectionMark(time=now, revision=revision, manifest=state.root.manifest)
    try:
        # Of several control planes, the one that moves the mark collects.
        await store.commit({MARK: entry.revision if entry else 0}, {MARK: after.SerializeToString()})
    except Conflict:
        return
    await write_unless_changed(store, (entry._replace(deleted=True) for entry in unused))
