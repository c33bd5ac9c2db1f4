"""Connections to the history's database. SQLite and PostgreSQL take the same statements."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from grpc import StatusCode

from controlplane.errors import Refusal
from toolway.errors import UserError

T = TypeVar("T")
# Runs one statement, which has `?` for each value, and gives its rows.
Sql = Callable[..., list[Any]]

# How long to wait for a connection, or for another control plane's write.
WAIT_SECONDS = 4
# Blocks are large, so they are read faster from large pages.
SQLITE_PAGE_BYTES = 16384
# Any number will do for PostgreSQL's advisory lock, as long as every control plane takes the same.
_WRITE_LOCK = 0x746F6F6C776179


class HistoryUnavailable(Refusal):
    code = StatusCode.FAILED_PRECONDITION


class Database(Protocol):
    # For messages. It holds no password.
    name: str
    # The column types of a generated key and of bytes.
    key_type: str
    bytes_type: str
    # The statements that start a write, which excludes other writes, and a read of one snapshot.
    begin_write: Sequence[str]
    begin_read: Sequence[str]
    errors: tuple[type[Exception], ...]

    def connect(self) -> Any: ...

    def execute(self, connection: Any, statement: str, values: Sequence[object]) -> list[Any]: ...


class Sqlite:
    key_type, bytes_type = "INTEGER PRIMARY KEY", "BLOB"
    begin_write: Sequence[str] = ("BEGIN IMMEDIATE",)
    begin_read: Sequence[str] = ("BEGIN",)
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)

    def __init__(self, path: Path) -> None:
        self._path, self.name = path, str(path)

    def connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)
        connection = sqlite3.connect(self._path, timeout=WAIT_SECONDS, isolation_level=None)
        # A power cut may undo the last batches, but cannot damage the file.
        connection.executescript(
            f"PRAGMA page_size = {SQLITE_PAGE_BYTES}; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
            "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 0; PRAGMA secure_delete = ON;"
        )
        return connection

    def execute(self, connection: sqlite3.Connection, statement: str, values: Sequence[object]) -> list[Any]:
        return connection.execute(statement, values).fetchall()


class Postgres:
    key_type, bytes_type = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "BYTEA"
    begin_write: Sequence[str] = (
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'",
        # A control plane that freezes within a write must not keep the lock from the others.
        f"SET LOCAL idle_in_transaction_session_timeout = '{10 * WAIT_SECONDS}s'",
        f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})",
    )
    begin_read: Sequence[str] = ("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",)

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise UserError("--history needs PostgreSQL's driver: install toolway[postgres].") from None
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # The driver's message may quote the password.
            raise UserError("--history is not a valid URL. Percent-encode the password in it.") from None
        defaults = {"connect_timeout": WAIT_SECONDS, "tcp_user_timeout": 10_000 * WAIT_SECONDS}
        self._settings: dict[str, Any] = defaults | given
        self._connect = psycopg.connect
        self.name = "PostgreSQL"
        self.errors: tuple[type[Exception], ...] = (psycopg.Error,)

    def connect(self) -> Any:
        # Without prepared statements, it also works through a pooler.
        return self._connect(autocommit=True, prepare_threshold=None, **self._settings)

    def execute(self, connection: Any, statement: str, values: Sequence[object]) -> list[Any]:
        cursor = connection.execute(statement.replace("?", "%s"), values, binary=True)
        return list(cursor) if cursor.description else []


class Connection:
    """Runs transactions one at a time, on a thread of its own. After a failure it connects anew."""

    def __init__(self, database: Database, begin: Sequence[str]) -> None:
        self._database, self._begin = database, begin
        self._thread = ThreadPoolExecutor(1, "history")
        self._open: Any = None

    async def run(self, work: Callable[[Sql], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._transact, work))
        except self._database.errors as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise HistoryUnavailable(
                f"The history in {self._database.name} cannot be used: {cause}."
            ) from None

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _transact(self, work: Callable[[Sql], T]) -> T:
        try:
            self._start()
            result = work(self._execute)
            self._execute("COMMIT")
        except BaseException:
            self._disconnect()
            raise
        return result

    def _start(self) -> None:
        first, *others = self._begin
        if self._open:
            try:
                self._execute(first)
            except self._database.errors:
                # The server may have restarted since the last transaction.
                self._disconnect()
        if not self._open:
            self._open = self._database.connect()
            self._execute(first)
        for statement in others:
            self._execute(statement)

    def _execute(self, statement: str, *values: object) -> list[Any]:
        return self._database.execute(self._open, statement, values)

    def _disconnect(self) -> None:
        connection, self._open = self._open, None
        if connection:
            with contextlib.suppress(*self._database.errors):
                connection.close()
