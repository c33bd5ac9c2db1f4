"""What grows with the catalog, and what does not."""

from dataclasses import replace

from benchmarks.gateway.echo import filler
from benchmarks.gateway.load import Client, cpu_per_call, cpu_seconds, megabytes, table
from benchmarks.gateway.stand import Stand

SIZES = (10, 40, 3616, 20_000, 100_000)
# A reply may take 64 MB, so the largest catalog is that of several servers.
PER_BACKEND = 20_000
# The size of the document that toolway and FastMCP both mount.
OPERATIONS = 3616


def _listing(target, tools):
    return replace(target, path="/mcp?tools=all", method="tools/list", tools=tools, connections=1)


def _backends(stand, size):
    names = ["b", *(f"b{number}" for number in range(1, size // PER_BACKEND))]
    return [stand.mcp(name, tools=min(size, PER_BACKEND) - 1) for name in names]


async def measure():
    with Stand() as stand:
        calls = {size: stand.workers(_backends(stand, size))[0] for size in SIZES}
        call = await cpu_per_call(calls, rounds=5)
        listed = await cpu_per_call({size: _listing(one, size) for size, one in calls.items()})
        rows = [
            [f"{size:,}", f"{call[size]:.0f}", f"{listed[size] / 1e3:.2f}", f"{megabytes(one.processes):.0f}"]
            for size, one in calls.items()
        ]
    with Stand() as stand:
        backend = stand.rest("b", map(filler, range(OPERATIONS - 1)))
        both = {"toolway": stand.workers([backend])[0], "FastMCP": stand.fastmcp(backend)}
        both = {name: _listing(one, OPERATIONS) for name, one in both.items()}
        first, later = {name: await _first(one) for name, one in both.items()}, await cpu_per_call(both)
    compared = [
        [name, *(f"{cost[one] / 1e3:,.1f}" for one in both), f"{cost['FastMCP'] / cost['toolway']:,.0f}"]
        for name, cost in (("The first after a change", first), ("Each later one", later))
    ]
    by_size = table(["Tools", "CPU per call, µs", "CPU to list them all, ms", "Worker's memory, MB"], rows)
    head = [f"A list of {OPERATIONS:,} OpenAPI operations", "toolway, ms of CPU", "FastMCP", "Ratio"]
    return f"{by_size}\n\n{table(head, compared)}"


async def _first(target):
    client = await Client.open(target)
    before = cpu_seconds(target.processes)
    await client.once()
    client.close()
    return (cpu_seconds(target.processes) - before) * 1e6
