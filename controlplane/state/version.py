"""One version of the stored config, and the changes that lead to the next.

A root names a manifest, which names one blob for each shard of each table. A change writes only its own
shards, and a record that it leaves alone is the same object in both states, so `is` finds the differences.
"""

import dataclasses
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from controlplane.errors import FailedPrecondition
from controlplane.state.blobs import digest_of
from toolway.catalog import pack, unpack
from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.snapshot import Snapshot
from toolway.secrets.sealing import KeyRing
from toolway.v1.backend_pb2 import Backend
from toolway.v1.resources_pb2 import Resources
from toolway.v1.stored_pb2 import Keys, Mount, Root, StoredVersion

# Covers everything in the store and in a backup, down to catalogs and plans. Raise it for any change that the
# release before would misread, such as a new kind of resource or a field that narrows a policy.
FORMAT = 2
# Part of the format. With 10,000 identities, a change to one rewrites about 20 KB.
SHARDS = 32

# Resource classes by kind, which is their field of `Resources`.
KINDS: dict[str, type[Any]] = {
    kind.name: GetMessageClass(kind.message_type)
    for kind in Resources.DESCRIPTOR.fields
    if kind.message_type is not None
}
MOUNTS = "mounts"
TABLES = KINDS | {MOUNTS: Mount}

Records = Mapping[str, Any]
ReadBlob = Callable[[str], Awaitable[bytes]]


@dataclass(frozen=True, eq=False)
class State:
    """Never changed once built, and neither are its records."""

    root: Root = field(default_factory=Root)
    # The store's revision of the root.
    revision: int = 0
    keys: Keys = field(default_factory=Keys)
    # By shard, such as "identities/7": its blob, and its records.
    manifest: Mapping[str, str] = field(default_factory=dict)
    shards: Mapping[str, Records] = field(default_factory=dict)
    tables: Mapping[str, Records] = field(default_factory=lambda: {table: {} for table in TABLES})
    # Encoded, by blob. One that the store has lost is empty, and fails to load on its own.
    catalogs: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def version(self) -> ConfigVersion:
        return ConfigVersion.of(self.root.store_id, self.root.number)

    @cached_property
    def ring(self) -> KeyRing:
        return KeyRing(list(self.keys.data))

    @property
    def backends(self) -> Mapping[str, Backend]:
        return self.tables["backends"]

    def mount(self, backend: str) -> Mount:
        return self.tables[MOUNTS].get(backend) or Mount()

    def made_by(self, sources: Collection[str]) -> list[tuple[str, str]]:
        """The kind and name of each resource that one of these sources owns, in order."""
        held = ((kind, resource) for kind in KINDS for resource in self.tables[kind].values())
        return sorted((kind, resource.name) for kind, resource in held if resource.metadata.source in sources)

    def snapshot(self, **parts: Any) -> Snapshot:
        """For the policy module. Its secrets stay in their stored form."""
        fields: dict[str, Any] = {kind: self.tables[kind] for kind in KINDS} | parts
        return Snapshot(self.version, **fields)

    @cached_property
    def blobs(self) -> set[str]:
        """Every blob that this version needs."""
        found = {self.root.manifest, *self.manifest.values()}
        for mount in self.tables[MOUNTS].values():
            found.update((mount.catalog, mount.source, mount.names, *mount.changes))
            found.update((mount.pending_source, mount.pending_change, mount.former_hints))
        return found - {""}

    def changes_since(self, before: "State") -> Iterator[tuple[str, str, Any, Any]]:
        """The table, name, old record and new record of each difference. An absent record is None."""
        for shard in self.shards.keys() | before.shards.keys():
            old, new = before.shards.get(shard, {}), self.shards.get(shard, {})
            if old is not new:
                table = shard.partition("/")[0]
                for name in old.keys() | new.keys():
                    if old.get(name) is not new.get(name):
                        yield table, name, old.get(name), new.get(name)


@dataclass(eq=False)
class Draft:
    """Changes worked out against `base`. They also fit a later state, unless it changed what they read."""

    base: State
    # By table and name. None deletes.
    records: dict[tuple[str, str], Message | None] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    keys: Keys | None = None
    # A new value for the root's `followed_source`.
    followed_source: str = ""
    # Set for an admin's write, which can then be listed and undone.
    entry: StoredVersion | None = None
    # Given a table, a name and a record: whether the draft depends on it, although it does not write it.
    reads: Callable[[str, str, Any], bool] = lambda table, name, record: False
    # Raises if the state that would result breaks a rule that spans resources.
    check: Callable[[State], None] = lambda state: None

    def add_blob(self, data: bytes) -> str:
        digest = digest_of(data)
        self.blobs[digest] = data
        return digest

    def new_blobs(self) -> dict[str, bytes]:
        """Those that the base lacks or has lost. Writing one again saves it from collection."""
        held = self.base.blobs - {digest for digest, data in self.base.catalogs.items() if not data}
        return {digest: data for digest, data in self.blobs.items() if digest not in held}

    def fits(self, state: State) -> bool:
        if (state.root.store_id, state.keys) != (self.base.root.store_id, self.base.keys):
            return False
        return not any(
            (table, name) in self.records or self.reads(table, name, new or old)
            for table, name, old, new in state.changes_since(self.base)
        )

    def onto(self, state: State) -> tuple[State, dict[str, bytes]]:
        """The next state, and the blobs of its shards, manifest and entry that are new."""
        edited: dict[str, dict[str, Any]] = {}
        for (table, name), record in self.records.items():
            shard = f"{table}/{zlib.crc32(name.encode()) % SHARDS}"
            if shard not in edited:
                edited[shard] = dict(state.shards.get(shard, {}))
            if record is None:
                edited[shard].pop(name, None)
            else:
                edited[shard][name] = record
        manifest, blobs = dict(state.manifest), {}
        for shard, records in edited.items():
            if records:
                data = pack(
                    {name: records[name].SerializeToString(deterministic=True) for name in sorted(records)}
                )
                manifest[shard] = digest_of(data)
                blobs[manifest[shard]] = data
            else:
                manifest.pop(shard, None)
        data = pack(dict(sorted(manifest.items())))
        root = Root()
        root.CopyFrom(state.root)
        root.number += 1
        # An earlier release would overlook what it does not know, such as a rule for approval.
        root.format = FORMAT
        root.followed_source = self.followed_source or root.followed_source
        root.manifest = digest_of(data)
        blobs[root.manifest] = data
        if self.entry:
            self.entry.version.number, self.entry.previous = root.number, state.root.newest_version
            data = self.entry.SerializeToString()
            root.newest_version = digest_of(data)
            blobs[root.newest_version] = data
        after = _with_shards(state, manifest, edited)
        catalogs = {
            digest: after.catalogs.get(digest) or self.blobs.get(digest, b"") for digest in _wanted(after)
        }
        return dataclasses.replace(after, root=root, keys=self.keys or state.keys, catalogs=catalogs), blobs


def parse_root(data: bytes, what: str = "store") -> Root:
    try:
        root = Root.FromString(data)
    except DecodeError:
        root = Root()
    if not root.format:
        raise FailedPrecondition(f"This {what} was not written by toolway, or is damaged.")
    if root.format > FORMAT:
        raise FailedPrecondition(
            f"This {what} has format {root.format}, and this toolway reads formats up to {FORMAT}. "
            "Upgrade toolway. Nothing was changed."
        )
    return root


async def load_tables(root: Root, before: State, read: ReadBlob) -> State:
    """The records that `root` names, reading only the shards that differ from `before`."""
    manifest = unpack(await read(root.manifest), dict[str, str])
    edited: dict[str, dict[str, Any]] = {}
    for shard, digest in manifest.items():
        if before.manifest.get(shard) != digest:
            kind, held = TABLES[shard.partition("/")[0]], before.shards.get(shard, {})
            edited[shard] = records = {}
            for name, data in unpack(await read(digest), dict[str, bytes]).items():
                record = kind.FromString(data)
                records[name] = held[name] if held.get(name) == record else record
    return dataclasses.replace(_with_shards(before, manifest, edited), root=root)


async def load_catalogs(state: State, read: ReadBlob) -> State:
    catalogs = {digest: state.catalogs.get(digest) or await read(digest) for digest in _wanted(state)}
    return dataclasses.replace(state, catalogs=catalogs)


def _wanted(state: State) -> set[str]:
    return {mount.catalog for mount in state.tables[MOUNTS].values()} - {""}


def _with_shards(state: State, manifest: Mapping[str, str], edited: Mapping[str, Records]) -> State:
    shards = {shard: edited[shard] if shard in edited else state.shards[shard] for shard in manifest}
    tables = dict(state.tables)
    for table in {shard.partition("/")[0] for shard in edited.keys() | (state.shards.keys() - shards.keys())}:
        merged: dict[str, Any] = {}
        for number in range(SHARDS):
            merged.update(shards.get(f"{table}/{number}", {}))
        tables[table] = merged
    return dataclasses.replace(state, manifest=manifest, shards=shards, tables=tables)
