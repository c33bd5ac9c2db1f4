"""Measures the call history.

python -m benchmarks.history cost     what it adds to the CPU of a call, over worker and control plane
                                          (further words are flags for the workers)
python -m benchmarks.history query    how long queries take over 10 million calls on SQLite
"""

import asyncio
import random
import resource
import secrets
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import uvloop

from benchmarks.gateway.load import Target, clients_of, cpu_seconds, table
from benchmarks.gateway.stand import KEY, Stand, access
from controlplane.history import blocks
from controlplane.history.archive import Archive
from controlplane.history.database import Sqlite
from controlplane.history.service import FILE
from dataplane.calls.history import SEND_SECONDS
from tests.controlplane.history.kit import batch, line
from tests.support.control import control_plane
from tests.support.gateway import Cluster

PAIRS, PAIR_SECONDS = 4, 4 * SEND_SECONDS
DAY, DAYS, CALLS_A_DAY = 86400, 30, 333_334
BATCH_CALLS = 2048
USERS, GROUPS, BACKENDS, TOOLS = 1000, 40, 30, 3000
QUERIES = {
    "The newest 100": ("ListCalls", {}),
    "100 of a rare caller": ("ListCalls", {"filter": {"subject": "user900", "outcome": "error"}}),
    "A filter that nothing meets": ("ListCalls", {"filter": {"subject": "nobody"}}),
    "By group": ("SummarizeCalls", {"by": "group"}),
    "By tool": ("SummarizeCalls", {"by": "tool"}),
    "By backend and day": ("SummarizeCalls", {"by": "backend", "bucket": f"{DAY}s"}),
    "By group and hour": ("SummarizeCalls", {"by": "group", "bucket": "3600s"}),
    "By tool and hour": ("SummarizeCalls", {"by": "tool", "bucket": "3600s"}),
    "One group's tools": ("SummarizeCalls", {"by": "tool", "filter": {"subject": "group:team3"}}),
    "Unused tools": ("ListUnusedTools", {}),
}


async def cost(flags):
    """Both gateways are driven at once. Without an audit log in `flags`, the history pays for the line too.

    Two like processes differ by a few percent, so each pair of gateways is started afresh.
    """
    pairs = [await _pair(flags, -1 if number % 2 else 1) for number in range(PAIRS)]
    low, middle, high = statistics.quantiles(sum(on) / sum(off) for on, off in pairs)
    rows = [
        [name, *(f"{statistics.mean(costs):.1f}" for costs in zip(*side, strict=True))]
        for name, side in zip(("on", "off"), zip(*pairs, strict=True), strict=True)
    ]
    ratio = f"The ratio is {middle:.3f}, with quartiles of {low:.3f} and {high:.3f}."
    return f"{table(['History', 'Worker, µs', 'Control plane, µs'], rows)}\n{ratio}"


async def _pair(flags, order):
    """With and without a history: the microseconds that a call costs the worker and the control plane."""
    with Stand() as stand:
        config, targets = {"backends": [stand.mcp("b")]} | access(), []
        for env in ({}, {"TOOLWAY_HISTORY": "off"}):
            cluster = stand.enter_context(Cluster(config, env, workers=1, retrievals=0, worker_flags=flags))
            services = (*cluster.workers.values(), *cluster.controls.values())
            processes = [psutil.Process(service.child.pid) for service in services]
            targets.append(Target(*cluster.workers, "/mcp", processes, "b__echo", token=KEY))
        async with clients_of(targets[0]) as on, clients_of(targets[1]) as off:

            async def drive(seconds):
                """The gateways get the same calls in step, so that neither wakes up less often."""
                calls, end = 0, time.monotonic() + seconds
                while time.monotonic() < end:
                    await asyncio.gather(*(client.once() for client in (*on, *off)[::order]))
                    calls += len(on)
                return calls

            # With its first batch, a worker learns whether there is a history.
            await drive(1.5 * SEND_SECONDS)
            processes = [process for target in targets for process in target.processes]
            before = [cpu_seconds([process]) for process in processes]
            calls = await drive(PAIR_SECONDS)
            costs = [(cpu_seconds([p]) - was) / calls * 1e6 for p, was in zip(processes, before, strict=True)]
            print(
                f"{calls / PAIR_SECONDS:.0f} calls a second each:",
                *(f"{c:.1f}" for c in costs),
                file=sys.stderr,
            )
    return costs[:2], costs[2:]


async def store_a_day(file, start):
    """Through the path that workers' batches take. Callers and tools follow Zipf's law."""
    chance, archive = random.Random(1), Archive(Sqlite(file), DAYS * DAY, 1 << 40)
    sessions = [secrets.token_hex(12) for _ in range(USERS)]
    weights = [1 / rank for rank in range(1, TOOLS + 1)]
    for first in range(0, CALLS_A_DAY, BATCH_CALLS):
        count = min(BATCH_CALLS, CALLS_A_DAY - first)
        users, tools = (chance.choices(range(n), weights[:n], k=count) for n in (USERS, TOOLS))
        sent = batch(
            [
                line(
                    f"backend{tool % BACKENDS}__operationNumber{tool}",
                    f"user{user}",
                    "ok" if chance.random() < 0.95 else "error",
                    round(chance.lognormvariate(4, 1), 3),
                    start + (first + at) * DAY / CALLS_A_DAY,
                    session=sessions[user],
                    address=f"10.0.{user // 250}.{user % 250}",
                    client="agent",
                    request_bytes=chance.randrange(100, 900),
                    result_bytes=chance.randrange(100, 30_000),
                )
                for at, (user, tool) in enumerate(zip(users, tools, strict=True))
            ]
        )
        for user in set(users):
            sent.groups[f"identity:user{user}"].names.extend(["staff", f"team{user % GROUPS}"])
        await archive.append(sent)
    await archive.upkeep()
    archive.close()


def repeat_the_day(file):
    """Copies its blocks to each later day. Only the column of times is moved, and the lines stay alike."""
    names = "first_time, last_time, calls, size, source, columns, frames"
    with sqlite3.connect(file) as db:
        rows = db.execute(f"SELECT {names} FROM toolway_history_blocks").fetchall()
        for shift in (day * DAY * 10**6 for day in range(1, DAYS)):
            for first, last, calls, size, source, encoded, frames in rows:
                columns = blocks.decode_columns(encoded)
                columns.times = memoryview((columns.time_array + shift).tobytes())
                moved = (
                    first + shift,
                    last + shift,
                    calls,
                    size,
                    source,
                    msgspec.msgpack.encode(columns),
                    frames,
                )
                db.execute(
                    f"INSERT INTO toolway_history_blocks ({names}) VALUES (?, ?, ?, ?, ?, ?, ?)", moved
                )
            db.commit()
    db.close()


async def query(folder):
    """Through the admin API of a control plane in this process. A folder that is given keeps its calls."""
    if not (file := Path(folder, FILE)).exists():
        await store_a_day(file, time.time() - DAYS * DAY)
        repeat_the_day(file)
    rows = []
    async with control_plane(Path(folder), history_days=DAYS + 1) as plane:
        calls = (await plane.call("SummarizeCalls")).total.usage.calls
        for name, (method, asked) in QUERIES.items():
            times = []
            for _ in range(3):
                wall, cpu = time.perf_counter(), time.process_time()
                await plane.call(method, **asked)
                times.append((time.perf_counter() - wall, time.process_time() - cpu))
            rows.append([name, *(f"{statistics.median(side):.2f}" for side in zip(*times, strict=True))])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    sizes = f"{calls:,} calls in {file.stat().st_size >> 20} MiB. The process peaked at {peak} MiB."
    return f"{table(['Query', 'Seconds', 'CPU seconds'], rows)}\n{sizes}"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cost", *flags]:
            print(uvloop.run(cost(flags)))
        case ["query", *kept]:
            with tempfile.TemporaryDirectory() as scratch:
                print(uvloop.run(query(*kept or [scratch])))
        case _:
            print(__doc__)
