"""What sessions cost: in memory, across a hop, and on several workers."""

import asyncio
import resource
from dataclasses import replace

from benchmarks.gateway.load import Client, cpu_per_call, latencies, percentile, table
from benchmarks.gateway.stand import Stand

SESSIONS = 10_000
RATE = 1000


async def measure():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Stand() as stand:
        backend = stand.mcp("b", "stateful")
        rows = await _memory(stand.toolway([backend]))
    with Stand() as stand:
        owner, other = stand.workers([stand.mcp("b", "stateful")], 2)
        cost = await cpu_per_call({"direct": owner, "forwarded": replace(other, home=owner.port)}, 1, 5)
        rows += [
            ["CPU of a call at its session's owner", f"{cost['direct']:.0f} µs"],
            [
                "CPU of both workers for a forwarded call",
                f"{cost['forwarded']:.0f} µs, {cost['forwarded'] / cost['direct']:.2f} times",
            ],
        ]
    for count in (1, 2, 4):
        with Stand() as stand:
            gateway = stand.toolway([stand.mcp("b", "stateful")], flags=["--workers", count])
            # Opened on one connection and called on another, a session lands on any worker.
            took = await latencies(gateway.target("b__echo", home=gateway.port), RATE, 5)
            figures = f"{percentile(took, 0.5):.2f} ms, {percentile(took, 0.99):.2f} ms"
            rows.append([f"P50 and P99 at {RATE:,} calls a second, `--workers {count}`", figures])
    return table(["Measure", "Figure"], rows)


async def _memory(gateway):
    [worker], target = gateway.services("worker"), gateway.target("b__echo")
    clients = [await Client.connect(target) for _ in range(8)]

    async def open_sessions(client, count):
        ids = []
        for _ in range(count):
            await client.initialize()
            await client.once()
            ids.append(client.session)
        return ids

    await open_sessions(clients[0], 1)
    before = worker.memory_info().rss
    opened = await asyncio.gather(
        *(open_sessions(client, SESSIONS // 8 - (client is clients[0])) for client in clients)
    )
    idle = worker.memory_info().rss - before
    streams = [await clients[0].listen(session) for ids in opened for session in ids]
    streaming = worker.memory_info().rss - before
    for writer in streams:
        writer.close()
    return [
        [
            f"Memory for each of {SESSIONS:,} sessions on one worker, each with a backend session",
            f"{idle / SESSIONS / 1e3:.1f} KB",
        ],
        ["The same with a GET stream open on each", f"{streaming / SESSIONS / 1e3:.1f} KB"],
    ]
