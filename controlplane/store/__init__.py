"""The little that the control plane asks of a store: read, compare-and-swap, and watch."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

# etcd's default limits. SQLite enforces them too, so that what works on one store works on the other.
MAX_OPERATIONS = 128
MAX_TRANSACTION_BYTES = 1536 * 1024
# What etcd's framing may add to one operation, with its key prefix.
OPERATION_OVERHEAD_BYTES = 300
# The pause before a broken watch starts again.
REWATCH_SECONDS = 0.1


class Conflict(Exception):
    """A key was not at the expected revision. After a lost reply, the write that moved it may be this one."""


class Unavailable(Exception):
    """The store does not answer. A write may or may not have happened."""


class Compacted(Unavailable):
    """The store no longer has the history that was asked for."""


class Refused(Unavailable):
    """The store answers but will not serve this client, so waiting does not help."""


class Full(Refused):
    """The store has no room for a write. Reads still work, and the message says how to make room."""


class Entry(NamedTuple):
    key: str
    value: bytes
    # The store's revision when the key was last written.
    revision: int
    # Only in a watch.
    deleted: bool = False


class Store(Protocol):
    """Reads are linearizable. Every method may raise Unavailable."""

    kind: str
    # Whether other control planes may use it too.
    shared: bool
    # The message of the last `Full`, until a write has succeeded again.
    full: str

    async def get(self, key: str) -> Entry | None: ...

    async def scan(self, prefix: str, *, keys_only: bool = False) -> tuple[int, list[Entry]]:
        """The store's revision, and the entries under `prefix` at that revision in key order."""

    async def commit(
        self, expect: Mapping[str, int], put: Mapping[str, bytes], delete: Collection[str] = ()
    ) -> int:
        """Write all or nothing if each key of `expect` is at its revision (0: absent). Gives the new one."""

    def watch(self, prefix: str, after: int) -> AsyncGenerator[list[Entry], None]:
        """Every change under `prefix` since revision `after`, in order. Ends only by raising."""

    def delete_command(self, key: str) -> str:
        """The shell command with which an operator deletes a key while no control plane starts."""

    async def aclose(self) -> None: ...


@runtime_checkable
class SharedStore(Store, Protocol):
    """Also tells control planes which of them are alive."""

    async def hold(self, key: str, value: bytes) -> None:
        """Write a key that vanishes a few seconds after this process last calls `beat`."""

    async def beat(self) -> bool:
        """False if the keys that were held have vanished already."""


def check_limits(expect: Mapping[str, int], put: Mapping[str, bytes], delete: Collection[str]) -> None:
    if max(len(expect), len(put) + len(delete)) > MAX_OPERATIONS:
        raise ValueError(f"A transaction holds at most {MAX_OPERATIONS} operations.")
    keys = (*expect, *put, *delete)
    size = sum(len(key.encode()) + OPERATION_OVERHEAD_BYTES for key in keys) + sum(map(len, put.values()))
    if size > MAX_TRANSACTION_BYTES:
        raise ValueError(f"A transaction holds at most {MAX_TRANSACTION_BYTES} bytes.")


def batches(items: Iterable[tuple[str, bytes]]) -> Iterator[dict[str, bytes]]:
    """Cut many writes into transactions, leaving each room to compare its own keys and one more."""
    batch: dict[str, bytes] = {}
    size = 0
    for key, value in items:
        cost = 2 * (len(key.encode()) + OPERATION_OVERHEAD_BYTES) + len(value)
        if batch and (len(batch) == MAX_OPERATIONS - 1 or size + cost > MAX_TRANSACTION_BYTES * 0.9):
            yield batch
            batch, size = {}, 0
        batch[key] = value
        size += cost
    if batch:
        yield batch


async def write_unless_changed(store: Store, entries: Iterable[Entry]) -> None:
    """Write or delete each entry whose key is still at the entry's revision, and skip the others."""

    async def commit(group: list[Entry]) -> None:
        try:
            await store.commit(
                {entry.key: entry.revision for entry in group},
                {entry.key: entry.value for entry in group if not entry.deleted},
                [entry.key for entry in group if entry.deleted],
            )
        except Conflict:
            now = await asyncio.gather(*(store.get(entry.key) for entry in group))
            rest = [e for e, held in zip(group, now, strict=True) if held and held.revision == e.revision]
            if rest and len(rest) < len(group):
                await commit(rest)

    by_key = {entry.key: entry for entry in entries}
    for batch in batches((key, entry.value) for key, entry in by_key.items()):
        await commit([by_key[key] for key in batch])


async def follow(store: Store, prefix: str, receive: Callable[[list[Entry], bool], None]) -> None:
    """Forever pass on what `prefix` holds: whole (True) at first and after any fault, else its changes.

    Reading everything again covers a failover, a compaction and a restore from backup alike.
    """
    while True:
        with contextlib.suppress(Unavailable):
            revision, entries = await store.scan(prefix)
            receive(entries, True)
            async with contextlib.aclosing(store.watch(prefix, revision)) as changes:
                async for entries in changes:
                    receive(entries, False)
        await asyncio.sleep(REWATCH_SECONDS)
