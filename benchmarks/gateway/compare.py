"""Compares the CPU per call of this checkout with that of another, to catch a change that slows calls down.

python -m benchmarks.gateway.compare OTHER/.venv/bin/toolway
"""

import sys
from dataclasses import replace

import uvloop

from benchmarks.gateway.load import MODERN, side_by_side, table
from benchmarks.gateway.stand import Stand
from tests.support.gateway import Gateway, Process

ROUNDS = 15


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
                rows.append([backend, targets[0].revision, *await side_by_side(*targets, ROUNDS)])
    return table(["Backend", "Client", "This, µs", "Other, µs", "Ratio (quartiles)"], rows)


if __name__ == "__main__":
    print(uvloop.run(compare(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
