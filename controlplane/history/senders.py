"""Which workers may have taken calls with them.

A worker's batches put it in a table, and its parting batch takes it out. So a worker that is in the table,
but not in the cluster, was killed or cut off. Nobody can count the calls that it had not sent, but a query of
that time can say that there may be some.
"""

from collections.abc import Collection
from datetime import UTC, datetime

from controlplane.history.database import Sql

# `last_time` is that of the last call it sent. `gone_time` is when it was first missed, or NULL.
TABLE = (
    "CREATE TABLE toolway_history_senders (id TEXT PRIMARY KEY, last_time BIGINT NOT NULL, gone_time BIGINT)"
)
# Bounds the table while workers crash in a loop. Those that were missed first are forgotten.
MAX_GONE = 10_000


def heard(sql: Sql, worker: str, last_time: int) -> None:
    parted(sql, worker)
    sql("INSERT INTO toolway_history_senders VALUES (?, ?, NULL)", worker, last_time)


def parted(sql: Sql, worker: str) -> None:
    sql("DELETE FROM toolway_history_senders WHERE id = ?", worker)


def upkeep(sql: Sql, present: Collection[str], now: int, expired: int) -> None:
    for worker, gone_time in sql("SELECT id, gone_time FROM toolway_history_senders"):
        if (worker in present) != (gone_time is None):
            gone_time = None if worker in present else now
            sql("UPDATE toolway_history_senders SET gone_time = ? WHERE id = ?", gone_time, worker)
    sql("DELETE FROM toolway_history_senders WHERE gone_time < ?", expired)
    gone = sql("SELECT id FROM toolway_history_senders WHERE gone_time IS NOT NULL ORDER BY gone_time")
    for (worker,) in gone[:-MAX_GONE]:
        parted(sql, worker)


def warnings(sql: Sql, present: Collection[str], since: int, until: int) -> list[str]:
    """One sentence, if workers may have taken calls of that time with them."""
    asked = "SELECT id, last_time FROM toolway_history_senders WHERE gone_time IS NULL OR gone_time >= ?"
    times = [last for worker, last in sql(asked, since) if worker not in present and last < until]
    if not times:
        return []
    who = "A worker was" if len(times) == 1 else f"{len(times):,} workers were"
    start = datetime.fromtimestamp(max(min(times), since) / 1e6, UTC)
    return [f"{who} killed or cut off, so some calls after {start:%Y-%m-%d %H:%M:%S} UTC may be missing."]
