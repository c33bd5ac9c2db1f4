"""Which workers may have taken calls with them.

A worker's batches put it in a table, and its parting batch takes it out. So a worker that is in the table,
but not in the cluster, was killed or cut off. Nobody can count the calls that it had not sent, but a query of
that time can say that there may be some.

A part may be down when a worker takes leave of it, as in a rolling restart. So the control plane that passes
the leave on vouches for the worker in its own part, and a query weighs what all parts say.
"""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from controlplane.history.database import Sql
from toolway.v1.history_pb2 import CallFilter, PartAnswer

# `last_time` is that of the last call it sent. `gone_time` is when it was first missed, or NULL.
TABLE = (
    "CREATE TABLE toolway_history_senders (id TEXT PRIMARY KEY, last_time BIGINT NOT NULL, gone_time BIGINT)"
)
# Bounds the table while workers crash in a loop. Those that were missed first are forgotten.
MAX_GONE = 10_000
# The `last_time` of a worker that this part vouches for.
_VOUCHED = -1


def heard(sql: Sql, worker: str, last_time: int) -> None:
    _forget(sql, worker)
    sql("INSERT INTO toolway_history_senders VALUES (?, ?, NULL)", worker, last_time)


def vouch(sql: Sql, worker: str) -> None:
    heard(sql, worker, _VOUCHED)


def parted(sql: Sql, worker: str) -> None:
    sql("DELETE FROM toolway_history_senders WHERE id = ? AND last_time != ?", worker, _VOUCHED)


def _forget(sql: Sql, worker: str) -> None:
    sql("DELETE FROM toolway_history_senders WHERE id = ?", worker)


def upkeep(sql: Sql, present: Collection[str], now: int, expired: int) -> None:
    for worker, gone_time in sql("SELECT id, gone_time FROM toolway_history_senders"):
        if (worker in present) != (gone_time is None):
            gone_time = None if worker in present else now
            sql("UPDATE toolway_history_senders SET gone_time = ? WHERE id = ?", gone_time, worker)
    sql("DELETE FROM toolway_history_senders WHERE gone_time < ?", expired)
    gone = sql("SELECT id FROM toolway_history_senders WHERE gone_time IS NOT NULL ORDER BY gone_time")
    for (worker,) in gone[:-MAX_GONE]:
        _forget(sql, worker)


def report(sql: Sql, present: Collection[str], since: int, answer: PartAnswer) -> None:
    for worker, last_time, gone_time in sql("SELECT id, last_time, gone_time FROM toolway_history_senders"):
        if last_time == _VOUCHED:
            answer.parted_workers.append(worker)
        elif worker not in present and (gone_time is None or gone_time >= since):
            answer.gone_workers[worker] = last_time


def warnings(answers: Sequence[PartAnswer], asked: CallFilter) -> list[str]:
    """One sentence, if workers may have taken calls of that time with them."""
    since, until = asked.since.ToMicroseconds(), asked.until.ToMicroseconds()
    vouched = {worker for answer in answers for worker in answer.parted_workers}
    last_times: dict[str, int] = {}
    for answer in answers:
        for worker, last in answer.gone_workers.items():
            last_times[worker] = max(last, last_times.get(worker, last))
    times = [last for worker, last in last_times.items() if worker not in vouched and last < until]
    if not times:
        return []
    who = "A worker was" if len(times) == 1 else f"{len(times):,} workers were"
    start = datetime.fromtimestamp(max(min(times), since) / 1e6, UTC)
    return [f"{who} killed or cut off, so some calls after {start:%Y-%m-%d %H:%M:%S} UTC may be missing."]
