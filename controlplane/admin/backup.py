"""A backup file: one version of the config and all else that is worth keeping, exactly as it is stored."""

import dataclasses
import functools
import hashlib

import msgspec

from controlplane.admin.writes import MAX_NAMED
from controlplane.cluster import credentials, sessions
from controlplane.cluster.approvals import records as approvals
from controlplane.cluster.edge import tokens
from controlplane.cluster.sign_in import records as sign_ins
from controlplane.errors import FailedPrecondition
from controlplane.state import blobs
from controlplane.state.repository import LostConfig, Repository
from controlplane.state.revivals import lifted_bans, replaced_secrets, revived_access
from controlplane.state.version import KINDS, State, load_catalogs, load_tables, parse_root
from controlplane.store import Store, batches
from toolway.errors import UserError
from toolway.v1.admin_pb2 import RestoreRequest, RestoreResponse

# A file is this line, the SHA-256 of the rest, and a MessagePack `Backup`.
MAGIC = b"toolway backup\n"
# A restore holds the whole file in memory. An etcd holds 2 GiB unless told otherwise.
MAX_BACKUP_BYTES = 4 * 1024**3
# No request for approval or sign-in is copied, since it may be spent or ended by the time of a restore.
COPIED = (sessions.PREFIX, credentials.PREFIX, tokens.PREFIX)


class Backup(msgspec.Struct):
    root: bytes
    blobs: dict[str, bytes] = {}
    # Sessions, users' own credentials and worker tokens, by key.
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


async def restore(config: Repository, file: bytes, flags: RestoreRequest) -> RestoreResponse:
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
    grants = {entry.key: entry.value for entry in (await config.store.scan(credentials.PREFIX))[1]}
    response = _differences(current, state)
    # Only this store's own backup shows what this store has revoked. Its oldest data key is never dropped.
    if current.keys.data[-1:] == state.keys.data[-1:]:
        response.revived.extend(revived_access(current, state))
        response.revived.extend(lifted_bans(current, state))
        response.revived.extend(replaced_secrets(current, state))
        response.revived.extend(credentials.revived(current, grants, state, backup.entries))
        standing = {entry.key: entry.value for entry in (await config.store.scan(tokens.PREFIX))[1]}
        response.revived.extend(tokens.revived(standing, backup.entries))
    # Users' credentials outlive a pruned backend, so a store without resources may still hold some.
    held = {"resources": count_resources(current), "users' credentials": len(grants)}
    response.overwrites = any(held.values())
    if flags.validate_only:
        return response
    for what, count in held.items():
        if count and not flags.replace:
            raise FailedPrecondition(
                f"The store already holds {count} {what}. To overwrite them, set `replace`."
            )
    if response.revived and not flags.revive:
        shown = ", ".join(response.revived[:MAX_NAMED])
        raise FailedPrecondition(
            f"The backup brings back what this store has revoked: {shown}. To go ahead, set `revive`."
        )
    await blobs.write(config.store, backup.blobs)
    if keys.data[0] in current.keys.data:
        # Keys that were rotated since may have leaked, so they do not become the current ones again.
        state = dataclasses.replace(state, keys=current.keys)
    config.vault.lock(root, state.keys)
    state = await config.replace(state, current)
    stale = set(await _replaced_keys(config.store)) - backup.entries.keys()
    for batch in batches(backup.entries.items()):
        await config.store.commit({}, batch)
    for batch in batches((key, b"") for key in stale):
        await config.store.commit({}, {}, batch)
    response.version = state.version
    return response


def _differences(current: State, restored: State) -> RestoreResponse:
    response = RestoreResponse(resources=count_resources(restored))
    for kind in KINDS:
        old, new = current.tables[kind], restored.tables[kind]
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                both = response.updated if name in old else response.created
                (both if name in new else response.deleted).add(kind=kind, name=name)
    return response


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


async def _replaced_keys(store: Store) -> list[str]:
    prefixes = (*COPIED, approvals.PREFIX, sign_ins.PREFIX)
    return [entry.key for prefix in prefixes for entry in (await store.scan(prefix, keys_only=True))[1]]
