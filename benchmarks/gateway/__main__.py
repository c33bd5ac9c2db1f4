"""Measures the gateway, and checks every answer.

    python -m benchmarks.gateway [PART...] [--write]

The parts are peers, survey, tracing, scale, changes, fleet, sessions and relay.
It needs Linux, nginx, and uv to fetch FastMCP and mcp-proxy. With --write the figures replace those in
docs/reference/performance.md, and the plot docs/images/call-cost.svg.
"""

import importlib
import re
import sys

import uvloop

from tests.support.needs import ROOT

PARTS = ("peers", "survey", "tracing", "scale", "changes", "fleet", "sessions", "relay")
PAGE, PLOT = ROOT / "docs/reference/performance.md", ROOT / "docs/images/call-cost.svg"


def main(words):
    if set(words) - {*PARTS, "--write"}:
        sys.exit(__doc__)
    for part in [part for part in PARTS if part in words] or PARTS:
        figures = uvloop.run(importlib.import_module(f"benchmarks.gateway.{part}").measure())
        figures, plot = figures if isinstance(figures, tuple) else (figures, None)
        print(figures, end="\n\n", flush=True)
        if "--write" in words:
            before, _, after = re.split(f"(<!-- {part} -->.*<!-- /{part} -->)", PAGE.read_text(), flags=re.S)
            PAGE.write_text(f"{before}<!-- {part} -->\n{figures}\n<!-- /{part} -->{after}")
            if plot:
                PLOT.parent.mkdir(exist_ok=True)
                PLOT.write_text(plot)


main(sys.argv[1:])
