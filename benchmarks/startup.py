"""How long `toolway --help` and a warm `toolway up` take, beside an interpreter that does nothing.

Run it from the project's root: python -m benchmarks.startup
"""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from tests.support.gateway import TOOLWAY, Gateway, environment
from toolway_cli.demo import HERE

RUNS = 5
CONFIG = {
    "backends": [
        {"name": "shop", "openapi": str(HERE / "shop.yaml"), "urls": ["http://127.0.0.1:1"]},
        {"name": "support", "command": [sys.executable, str(HERE / "support.py")]},
    ]
}

# Seconds on the clock, and of CPU.
Timing = tuple[float, float]


def command(*words: str) -> Timing:
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, env=environment("."))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start, sum(after[:2]) - sum(before[:2])


def restart(gateway: Gateway) -> Timing:
    gateway.process.stop()
    start = time.perf_counter()
    gateway.start()
    processes = [psutil.Process(gateway.process.child.pid), *gateway.process.descendants()]
    return time.perf_counter() - start, sum(sum(process.cpu_times()[:2]) for process in processes)


def row(name: str, run: Callable[[], Timing]) -> None:
    clock, cpu = map(statistics.median, zip(*(run() for _ in range(RUNS)), strict=True))
    print(f"| {name} | {clock * 1000:,.0f} | {cpu * 1000:,.0f} |")


def main() -> None:
    print("| | Clock, ms | CPU, ms |\n| --- | --- | --- |")
    row("`python -c pass`", lambda: command(sys.executable, "-c", "pass"))
    row("`toolway --help`", lambda: command(*TOOLWAY, "--help"))
    with Gateway(CONFIG) as gateway:
        row("`toolway up` until ready, all four processes", lambda: restart(gateway))


if __name__ == "__main__":
    main()
