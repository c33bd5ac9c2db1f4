"""A backup file: one version of the config and all else that is worth keeping, exactly as it is stored."""

import functools
import hashlib

import msgspec

from controlplane.cluster import credentials, sessions
from controlplane.errors import FailedPrecondition
from controlplane.state import blobs
from controlplane.state.repository import LostConfig, Repository
from controlplane.state.version import KINDS, State, load_catalogs, load_tables, parse_root
from controlplane.store import Store, batches
from toolway.errors import UserError

# A file is this line, the SHA-256 of the rest, and a MessagePack `Backup`.
MAGIC = b"toolway backup\n"
# A restore holds the whole file in memory. An etcd holds 2 GiB unless told otherwise.
MAX_BACKUP_BYTES = 4 * 1024**3
# The other folders of the store describe only running processes.
COPIED = (sessions.PREFIX, credentials.PREFIX)


class Backup(msgspec.Struct):
    root: bytes
    blobs: dict[str, bytes] = {}
    # Sessions and users' own credentials, by key.
    entries: dict[str, bytes] = {}


async def export(config: Repository) -> bytes:
    # These come first, so that the config holds every key that they are sealed under.
    entries = {entry.key: entry.value for prefix in COPIED for entry in (await config.store.scan(prefix))[1]}
    state = await config.latest()
    backup = Backup(state.root.SerializeToString(), entries=entries)
    for digest in sorted(state.blobs):
        backup.blobs[digest] = state.catalogs.get(digest) or await blobs.read(config.store, digest)
    body = msgspec.msgpack.encode(backup)
    return MAGIC + hashlib.sha256(body).digest() + body


async def restore(config: Repository, file: bytes, replace: bool) -> State:
    """The whole file is checked before the store is touched, and the config then changes in one step."""
    backup = _parse(file)
    root = parse_root(backup.root, "backup")
    keys = config.vault.unlock(root, "backup")
    read = functools.partial(_blob, backup)
    state = await load_catalogs(await load_tables(root, State(keys=keys), read), read)
    for digest in state.blobs:
        await read(digest)
    try:
        current = await config.latest()
    except LostConfig:
        current = State()
    if not replace:
        # Users' credentials outlive a pruned backend, so a store without resources may still hold some.
        _, grants = await config.store.scan(credentials.PREFIX, keys_only=True)
        for count, what in ((count_resources(current), "resources"), (len(grants), "users' credentials")):
            if count:
                raise FailedPrecondition(
                    f"The store already holds {count} {what}. To overwrite them, set `replace`."
                )
    await blobs.write(config.store, backup.blobs)
    config.vault.lock(root, keys)
    state = await config.replace(state, current)
    stale = set(await _copied_keys(config.store)) - backup.entries.keys()
    for batch in batches(backup.entries.items()):
        await config.store.commit({}, batch)
    for batch in batches((key, b"") for key in stale):
        await config.store.commit({}, {}, batch)
    return state


def count_resources(state: State) -> int:
    return sum(len(state.tables[kind]) for kind in KINDS)


def _parse(file: bytes) -> Backup:
    if not file.startswith(MAGIC):
        raise UserError("This is not a toolway backup.")
    rest = memoryview(file)[len(MAGIC) :]
    if hashlib.sha256(rest[32:]).digest() != rest[:32]:
        raise UserError("This backup is incomplete or damaged: its checksum does not match.")
    try:
        return msgspec.msgpack.decode(rest[32:], type=Backup)
    except msgspec.DecodeError:
        raise UserError("This backup has a form that this toolway cannot read. Upgrade toolway.") from None


async def _blob(backup: Backup, digest: str) -> bytes:
    if blobs.digest_of(backup.blobs.get(digest, b"")) != digest:
        raise UserError(f"This backup is damaged: blob {digest} is missing or altered.")
    return backup.blobs[digest]


async def _copied_keys(store: Store) -> list[str]:
    return [entry.key for prefix in COPIED for entry in (await store.scan(prefix, keys_only=True))[1]]
