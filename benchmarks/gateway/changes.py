"""How long commands and starts take, and what a change of a large catalog does to calls."""

import asyncio
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import replace

from benchmarks.gateway.echo import filler
from benchmarks.gateway.load import Client, clients_of, cpu_seconds, family, latencies, percentile, table
from benchmarks.gateway.stand import KEY, Stand, access
from tests.support.gateway import TOOLWAY, environment, is_ready, wait_until

TOOLS = 20_000
# Calls a second while the catalog is swapped.
RATE = 200


async def measure():
    # The large server has a process of its own, which writing its list keeps busy.
    with Stand() as stand, Stand() as other:
        small = stand.mcp("small")
        gateway = stand.toolway([small])
        starts = {
            "`python -c pass`": _median(_command, gateway, sys.executable, "-c", "pass"),
            "`toolway --help`": _median(_command, gateway, *TOOLWAY, "--help"),
            "`toolway status`": _median(_command, gateway, *TOOLWAY, "status"),
            "`toolway call`": _median(
                _command, gateway, *TOOLWAY, "call", "small__echo", "text=hi", "--key", KEY
            ),
            "A warm `toolway up` until ready, with one tool": _median(_restart, gateway),
        }

        def apply(large):
            return asyncio.to_thread(gateway.apply, {"backends": [small, large]} | access())

        server, document = other.mcp("large", tools=TOOLS), stand.rest("large", map(filler, range(TOOLS)))
        # A client that lists every tool and holds a stream makes the worker look at each new catalog.
        listener = await Client.open(replace(gateway.target(), path="/mcp?tools=all"))
        stream = await listener.listen()
        swaps = [
            await _during("No change", gateway, asyncio.sleep(5)),
            await _during(f"An MCP server lists {TOOLS:,} tools in one page", gateway, apply(server)),
            await _during("An OpenAPI document of as many takes its place", gateway, apply(document)),
        ]
        stream.close()
        starts[f"The same with {TOOLS:,} tools"] = _median(_restart, gateway)
        starts[f"A new worker until ready, with {TOOLS:,} tools"] = _median(_new_worker, gateway)
    head = ["Change", "Until served and indexed, s", "P99, ms", "Slowest call, ms", "Longest stall, ms"]
    rows = [[name, *(f"{seconds * 1e3:,.0f}" for seconds in pair)] for name, pair in starts.items()]
    swaps[0][1] = ""
    return f"{table(head, swaps)}\n\n{table(['Start', 'Clock, ms', 'CPU, ms'], rows)}"


async def _during(name, gateway, change):
    target = gateway.target("small__echo")
    started, until = time.perf_counter(), asyncio.create_task(change)
    took, stall = await asyncio.gather(latencies(target, RATE, until=until), _longest_stall(gateway, until))
    await until
    figures = time.perf_counter() - started, percentile(took, 0.99), took[-1], stall
    return [name, *(f"{figure:.1f}" for figure in figures)]


async def _longest_stall(gateway, until):
    """The most CPU that the worker spends while one call waits. It leaves out what other processes take."""
    worker, longest = gateway.services("worker"), 0
    async with clients_of(gateway.target("small__echo", connections=1)) as [client]:
        while not until.done():
            before = cpu_seconds(worker)
            await client.once()
            longest = max(longest, cpu_seconds(worker) - before)
            await asyncio.sleep(0.001)
    return longest * 1e3


def _median(run, *arguments):
    """Of three runs, each of which gives its seconds on the clock and of CPU."""
    return [*map(statistics.median, zip(*(run(*arguments) for _ in range(3)), strict=True))]


def _command(gateway, *words):
    env = environment(gateway.folder, gateway.env)
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, cwd=gateway.folder, env=env)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, sum(after[:2]) - sum(before[:2])


def _restart(gateway):
    gateway.process.stop()
    started = time.perf_counter()
    gateway.start()
    return time.perf_counter() - started, cpu_seconds(family(gateway.target().processes))


def _new_worker(gateway):
    """From when the supervisor starts it."""
    [old] = gateway.services("worker")
    old.kill()
    [new] = wait_until(lambda: [worker for worker in gateway.services("worker") if worker != old])
    started = time.perf_counter()
    wait_until(lambda: is_ready(gateway.port))
    return time.perf_counter() - started, cpu_seconds([new])
