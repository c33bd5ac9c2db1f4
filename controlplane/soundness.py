"""Refuses, before a control plane serves, a store that has lost or garbled what it held."""

import contextlib
import os
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from controlplane.catalogs import collector
from controlplane.catalogs.refresher import OUTCOMES
from controlplane.cluster import credentials, sessions
from controlplane.state import blobs
from controlplane.state.repository import ROOT
from controlplane.store import Store
from toolway.errors import UserError
from toolway.v1.credentials_pb2 import UserCredential
from toolway.v1.stored_pb2 import CollectionMark, RefreshOutcome, StoredSession

# The records outside the config, whose own blobs are checked against their hashes as they are read.
RECORDS: dict[str, type[Message]] = {
    sessions.PREFIX: StoredSession,
    credentials.PREFIX: UserCredential,
    OUTCOMES: RefreshOutcome,
    collector.MARK: CollectionMark,
}


async def check(store: Store, mark: Path | None) -> None:
    """`mark` is a file that exists once the store has held a config. It outlives the store's content."""
    # Read first, because a control plane that shares the folder may be making the store just now.
    was_used = bool(mark and os.path.exists(mark))
    held = {}
    for prefix, kind in RECORDS.items():
        held[prefix] = entries = (await store.scan(prefix))[1]
        for entry in entries:
            try:
                kind.FromString(entry.value)
            except (DecodeError, TypeError):
                raise UserError(
                    f"The store is damaged: the record {entry.key} cannot be read. "
                    f"To go on without that record, run: {store.delete_command(entry.key)}"
                ) from None
    # A first start writes one blob before the root, so another control plane may see that one alone.
    chunks = (await store.scan(blobs.PREFIX, keys_only=True))[1]
    if await store.get(ROOT):
        return
    if len(chunks) > 1 or any(held.values()):
        raise UserError(
            f"The store is damaged: it holds records, but its config ({ROOT}) is gone. "
            "Start with a new --data-dir or --etcd-prefix and the same secret key, and run `toolway restore`."
        )
    if was_used:
        raise UserError(
            "The store is empty, although it held a config before. Put back a copy of it. "
            f"To begin anew, or to run `toolway restore`, delete {mark}."
            + (" Another --etcd-prefix does the same." if store.shared else "")
        )


def remember(mark: Path | None) -> None:
    """A full disk must not stop a control plane whose store is sound."""
    if mark:
        with contextlib.suppress(OSError):
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()
