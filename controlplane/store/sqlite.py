"""The embedded store: one SQLite file, held by one control plane."""

import asyncio
import shlex
import sqlite3
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from controlplane.store import Compacted, Conflict, Entry, Full, Unavailable, check_limits
from toolway.errors import UserError

T = TypeVar("T")

# Watches are fed from memory. One that falls this far behind gets Compacted, and reads afresh.
HISTORY_BYTES = 4 * 1024 * 1024
# What an entry costs in memory beside its value.
ENTRY_BYTES = 256

# Of these tables. The format of the values in them has a version of its own.
SCHEMA_VERSION = 1
SCHEMA = f"""
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, revision INTEGER NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS clock (id INTEGER PRIMARY KEY, revision INTEGER NOT NULL);
INSERT OR IGNORE INTO clock VALUES (0, 1);
"""


class SqliteStore:
    kind = "sqlite"
    shared = False
    full = ""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = _open(path)
        # One thread does all the reading and writing, which puts them in one order.
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._loop = asyncio.get_running_loop()
        self._revision: int = self._db.execute("SELECT revision FROM clock").fetchone()[0]
        self._history: deque[Entry] = deque()
        self._history_bytes = 0
        self._compacted = self._revision
        self._written = asyncio.Event()

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            return await self._loop.run_in_executor(self._thread, job)
        except sqlite3.Error as error:
            if _is_full(error):
                self.full = (
                    f"The disk that holds {self._path} is full or failing, so no change is stored, "
                    "not even the removal of a key. Free some space on it. "
                    "To shut callers out until then, stop the workers."
                )
                raise Full(self.full) from error
            raise Unavailable(f"SQLite: {error}") from error

    async def get(self, key: str) -> Entry | None:
        query = "SELECT key, value, revision FROM entries WHERE key = ?"
        row = await self._run(lambda: self._db.execute(query, (key,)).fetchone())
        return Entry(*row) if row else None

    async def scan(self, prefix: str, *, keys_only: bool = False) -> tuple[int, list[Entry]]:
        value = "x''" if keys_only else "value"
        query = f"SELECT key, {value}, revision FROM entries WHERE key >= ? AND key < ? ORDER BY key"

        def read() -> tuple[int, list[Entry]]:
            rows = self._db.execute(query, (prefix, prefix + "\U0010ffff"))
            return self._revision, [Entry(*row) for row in rows]

        return await self._run(read)

    async def commit(
        self, expect: Mapping[str, int], put: Mapping[str, bytes], delete: Collection[str] = ()
    ) -> int:
        check_limits(expect, put, delete)
        return await self._run(lambda: self._write(expect, put, delete))

    def _write(self, expect: Mapping[str, int], put: Mapping[str, bytes], delete: Collection[str]) -> int:
        db, revision = self._db, self._revision + 1
        with db:
            for key, expected in expect.items():
                row = db.execute("SELECT revision FROM entries WHERE key = ?", (key,)).fetchone()
                if (row[0] if row else 0) != expected:
                    raise Conflict(key)
            changes = [Entry(key, value, revision) for key, value in put.items()]
            db.executemany(
                "REPLACE INTO entries (key, value, revision) VALUES (?, ?, ?)", [c[:3] for c in changes]
            )
            for key in delete:
                if db.execute("DELETE FROM entries WHERE key = ?", (key,)).rowcount:
                    changes.append(Entry(key, b"", revision, deleted=True))
            if not changes:
                return self._revision
            db.execute("UPDATE clock SET revision = ?", (revision,))
        self._revision, self.full = revision, ""
        # From this thread, so that watchers hear of the write even if its caller was cancelled.
        self._loop.call_soon_threadsafe(self._announce, changes)
        return revision

    def _announce(self, changes: list[Entry]) -> None:
        self._history += changes
        self._history_bytes += sum(len(entry.value) + ENTRY_BYTES for entry in changes)
        while self._history_bytes > HISTORY_BYTES:
            dropped = self._history.popleft()
            self._history_bytes -= len(dropped.value) + ENTRY_BYTES
            self._compacted = dropped.revision
        self._written.set()
        self._written = asyncio.Event()

    async def watch(self, prefix: str, after: int) -> AsyncGenerator[list[Entry], None]:
        while True:
            if after < self._compacted:
                raise Compacted(f"history starts at revision {self._compacted}")
            written = self._written
            news = list(takewhile(lambda entry: entry.revision > after, reversed(self._history)))  # noqa: B023
            if news:
                after = news[0].revision
            if changes := [entry for entry in reversed(news) if entry.key.startswith(prefix)]:
                yield changes
            await written.wait()

    def delete_command(self, key: str) -> str:
        quoted = key.replace("'", "''")
        return shlex.join(["sqlite3", str(self._path), f"DELETE FROM entries WHERE key = '{quoted}'"])

    async def aclose(self) -> None:
        await self._run(self._db.close)
        self._thread.shutdown()


def _is_full(error: sqlite3.Error) -> bool:
    """A full disk gives the first code. A user's quota, or a limit on the size of files, gives the second."""
    return getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"The store {path} is damaged: {cause}. Put back a copy of it, or start with a new --data-dir "
        "and the same secret key, and run `toolway restore`."
    )


def _open(path: Path) -> sqlite3.Connection:
    is_new = not path.exists()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        raise UserError(f"Cannot use {path}: {error.strerror}.") from None
    # SQLite takes an empty file for a new database, and would throw away the log beside it.
    if not is_new and not path.stat().st_size:
        raise _damaged(path, "the file is empty")
    db = sqlite3.connect(path, timeout=1, check_same_thread=False)
    try:
        # The exclusive lock lasts as long as the process, however that ends.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if db.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
            db.close()
            raise UserError(f"A later release wrote {path}. Upgrade toolway. Nothing was changed.")
        if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            db.close()
            raise _damaged(path, " ".join(finding.split()))
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            f"PRAGMA secure_delete = ON; BEGIN EXCLUSIVE; {SCHEMA} COMMIT;"
        )
    except sqlite3.Error as error:
        db.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise UserError(
                f"Another control plane is using {path}. Give each its own --data-dir, or share an etcd."
            ) from None
        if is_new:
            path.unlink()
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise _damaged(path, str(error)) from None
        raise UserError(
            f"Cannot open {path}: {'its disk is full or failing' if _is_full(error) else error}."
        ) from None
    return db
