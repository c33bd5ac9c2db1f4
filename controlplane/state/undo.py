"""The versions that admins' writes made, each with what it takes to undo it.

The root names the newest, and each names the one before, so a write adds one small blob whatever is kept.
Only the start of that chain counts as kept. The collector deletes the rest, and so bounds the store's share.
"""

import time
from typing import Any

from controlplane.state import blobs
from controlplane.state.changes import changes_of
from controlplane.state.version import KINDS, Draft, State
from controlplane.store import Store
from toolway.catalog import pack, unpack
from toolway.v1.resources_pb2 import Resources
from toolway.v1.stored_pb2 import StoredVersion

# Listing versions reads each of them.
VERSIONS_KEPT = 200
# Of former resources and documents together. An etcd holds 2 GiB unless told otherwise.
BYTES_KEPT = 64 * 1024 * 1024


async def record(store: Store, draft: Draft, author: str, source: str, by_owner: bool) -> None:
    """Have the draft, which is complete, add itself to the chain."""
    base, former = draft.base, Resources()
    entry = StoredVersion(by_owner=by_owner)
    entry.version.author, entry.version.source = author, source
    entry.version.time.FromNanoseconds(time.time_ns())
    entry.version.changes.extend(changes_of(draft, base))
    for change in entry.version.changes:
        if (old := base.tables[change.kind].get(change.name)) is not None:
            getattr(former, change.kind).append(old)
            if getattr(old, "openapi", "") and (document := base.mount(old.name).source):
                entry.documents[old.name] = document
                entry.sizes[document] = await blobs.size(store, document)
    if entry.version.changes:
        entry.former = draft.add_blob(data := pack(former.SerializeToString()))
        entry.sizes[entry.former] = len(data)
        draft.entry = entry


async def kept(store: Store, state: State) -> dict[str, StoredVersion]:
    """By blob, newest first. A backup holds none, so after a restore the chain may break off anywhere."""
    found: dict[str, StoredVersion] = {}
    sizes: dict[str, int] = {}
    digest = state.root.newest_version
    while digest and len(found) < VERSIONS_KEPT:
        try:
            entry = StoredVersion.FromString(data := await blobs.read(store, digest))
        except blobs.MissingBlob:
            break
        sizes |= {digest: len(data), **entry.sizes}
        if sum(sizes.values()) > BYTES_KEPT:
            break
        found[digest], digest = entry, entry.previous
    return found


async def needed_blobs(store: Store, state: State) -> set[str]:
    return {blob for digest, entry in (await kept(store, state)).items() for blob in (digest, *entry.sizes)}


async def former_resources(store: Store, entry: StoredVersion) -> dict[tuple[str, str], Any]:
    """What the version replaced or deleted, by kind and name."""
    former = Resources.FromString(unpack(await blobs.read(store, entry.former), bytes))
    return {(kind, resource.name): resource for kind in KINDS for resource in getattr(former, kind)}
