"""Compares the CPU per call of this checkout with that of another, to catch a change that slows calls down.

    python -m benchmarks.gateway.compare OTHER/.venv/bin/toolway

Both gateways are driven at the same moment, so whatever else the machine does weighs on both alike.
"""

import asyncio
import statistics
import sys
from dataclasses import replace

import uvloop

from benchmarks.gateway.load import MODERN, cpu_per_call, table
from benchmarks.gateway.stand import Stand
from tests.support.gateway import Gateway, Process

ROUNDS, SECONDS = 15, 0.4


async def compare(other):
    class OtherGateway(Gateway):
        def spawn(self, *words):
            return self._stack.enter_context(Process([other, *words], self.folder, self.env))

    rows = []
    with Stand() as stand:
        backends = [stand.mcp("mcp"), stand.rest("rest")]
        gateways = stand.toolway(backends), stand.toolway(backends, kind=OtherGateway)
        for backend in ("mcp", "rest"):
            legacy = [gateway.target(f"{backend}__echo") for gateway in gateways]
            for targets in (legacy, [replace(target, revision=MODERN) for target in legacy]):
                rounds = [await _round(targets) for _ in range(ROUNDS)]
                costs = (f"{statistics.median(side):.0f}" for side in zip(*rounds, strict=True))
                low, middle, high = statistics.quantiles(ours / theirs for ours, theirs in rounds)
                rows.append([backend, targets[0].revision, *costs, f"{middle:.3f} ({low:.2f} to {high:.2f})"])
    return table(["Backend", "Client", "This, µs", "Other, µs", "Ratio (quartiles)"], rows)


async def _round(targets):
    costs = await asyncio.gather(*(cpu_per_call({"": target}, SECONDS, 1) for target in targets))
    return [cost[""] for cost in costs]


if __name__ == "__main__":
    print(uvloop.run(compare(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
