"""What grows with the catalog, and what does not."""

import asyncio
import time
from dataclasses import replace

from benchmarks.gateway.echo import filler
from benchmarks.gateway.load import cpu_per_call, latencies, megabytes, percentile, table
from benchmarks.gateway.stand import Stand, access
from tests.support.gateway import is_ready, wait_until

SIZES = (10, 40, 3616, 20_000, 100_000)
PAGE = 2000
# Calls a second while the catalog is swapped.
RATE = 500


async def measure():
    with Stand() as stand:
        gateways = {size: stand.toolway([stand.mcp("b", tools=size - 1)]) for size in SIZES}
        workers = {size: gateway.services("worker") for size, gateway in gateways.items()}
        calls = {
            size: replace(one.target("b__echo"), processes=workers[size]) for size, one in gateways.items()
        }
        lists = {
            size: replace(one, path="/mcp?tools=all", method="tools/list", expect=b"b__echo", connections=1)
            for size, one in calls.items()
        }
        theirs = stand.fastmcp(stand.rest("rest", map(filler, range(3615))))
        lists["FastMCP"] = replace(theirs, method="tools/list", expect=b'"echo"', connections=1)
        call, listed = await cpu_per_call(calls), await cpu_per_call(lists)
        # toolway's first page is measured, and its whole list is that many pages.
        whole = {size: listed[size] / 1e3 * max(1, size / PAGE) for size in SIZES}
        rows = [
            [f"{size:,}", f"{call[size]:.0f}", f"{whole[size]:.2f}", f"{megabytes(workers[size]):.0f}"]
            for size in SIZES
        ]
        by_size = table(
            ["Tools", "CPU per call, µs", "CPU to list them all, ms", "Worker's memory, MB"], rows
        )
        ahead = listed["FastMCP"] / 1e3 / whole[3616]
        peer = f"FastMCP takes {listed['FastMCP'] / 1e3:,.0f} ms to list 3,616 tools, which is {ahead:,.0f} times as long."
    return f"{by_size}\n\n{peer}\n\n{await _changes()}"


async def _changes():
    with Stand() as stand:
        small, large = stand.mcp("small"), stand.mcp("large", tools=20_000)
        gateway = stand.toolway([small])
        target = gateway.target("small__echo")
        quiet = await latencies(target, RATE, 5)
        started = time.perf_counter()
        applying = asyncio.create_task(
            asyncio.to_thread(gateway.apply, {"backends": [small, large]} | access())
        )
        busy = await latencies(target, RATE, until=applying)
        await applying
        applied = time.perf_counter() - started
        gateway.process.stop()
        started = time.perf_counter()
        gateway.start()
        warm = time.perf_counter() - started
        [worker] = gateway.services("worker")
        started = time.perf_counter()
        worker.kill()
        wait_until(lambda: gateway.services("worker") not in ([], [worker]) and is_ready(gateway.port))
        restarted = time.perf_counter() - started
    return table(
        ["With 20,000 tools", "Figure"],
        [
            ["`toolway apply --wait` of the new backend, until it is indexed", f"{applied:.1f} s"],
            [
                f"Latency meanwhile at {RATE} calls a second: P99, worst",
                f"{percentile(busy, 0.99):.1f} ms, {busy[-1]:.1f} ms",
            ],
            ["The same without a change", f"{percentile(quiet, 0.99):.1f} ms, {quiet[-1]:.1f} ms"],
            ["A warm `toolway up` until ready", f"{warm:.1f} s"],
            ["A new worker until ready", f"{restarted:.1f} s"],
        ],
    )
