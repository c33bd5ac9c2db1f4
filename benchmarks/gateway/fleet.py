"""What many backends cost a first start, and what many identities and policies cost a dry run."""

import time

import psutil

from benchmarks.gateway.echo import filler
from benchmarks.gateway.load import cpu_seconds, family, table
from benchmarks.gateway.stand import Stand
from tests.support.gateway import wait_until

TOOLS, BACKEND_COUNTS = 2000, (100, 1000)
CALLERS = 10_000


async def measure():
    starts = []
    for kind in ("MCP", "REST"):
        few, many = (_first_start(kind, count) for count in BACKEND_COUNTS)
        starts.append([kind, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])
    counts = (f"{count:,} backends, s of CPU" for count in BACKEND_COUNTS)
    first = table([f"A first start with {TOOLS:,} tools", *counts, "Ratio"], starts)
    head = [f"`apply --dry-run` with {CALLERS:,} identities and policies", "Clock, s", "Control plane, MB"]
    return f"{first}\n\n{table(head, _dry_runs())}"


def _first_start(kind, count):
    each = TOOLS // count
    with Stand() as stand:
        backends = [
            stand.mcp(f"b{n}", tools=each)
            if kind == "MCP"
            else stand.rest(f"b{n}", map(filler, range(n * each, (n + 1) * each)))
            for n in range(count)
        ]
        gateway = stand.toolway(backends)
        [control] = gateway.services("control")
        processes = family(gateway.target().processes)
        wait_until(lambda: control.cpu_percent(1) < 10, "the control plane to come to rest")
        return cpu_seconds(processes)


def _dry_runs():
    def policy(name, subject, backend):
        return {"name": name, "subjects": [subject], "allow": [f"{backend}__*"]}

    rules = {
        "identities": [{"name": f"i{n}", "api_key": {"value": f"key-{n:040}"}} for n in range(CALLERS)],
        "policies": [policy(f"p{n}", f"identity:i{n}", f"b{n % 10}") for n in range(CALLERS)],
    }
    cases = {"one identity": "identity:i1", "every identity": "authenticated"}
    rows = []
    with Stand() as stand:
        gateway = stand.toolway([stand.mcp(f"b{n}", tools=100) for n in range(10)], rules)
        [control] = gateway.services("control")
        for name, subject in cases.items():
            change = stand.file("change.json", {"policies": [policy("more", subject, "b0")]})
            started = time.perf_counter()
            shown = gateway.run("apply", change, "--dry-run")
            seconds = time.perf_counter() - started
            assert "gain" in shown.stdout, shown
            memory = psutil.Process(control.pid).memory_info().rss >> 20
            rows.append([f"A new policy for {name}", f"{seconds:.1f}", memory])
    return rows
