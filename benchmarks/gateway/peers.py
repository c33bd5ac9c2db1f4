"""toolway beside FastMCP, mcp-proxy and nginx."""

from dataclasses import replace
from html import escape

from benchmarks.gateway.load import MODERN, cpu_per_call, latencies, megabytes, percentile, table
from benchmarks.gateway.stand import STDIO, Stand

# Calls a second: about a third of what the slowest can take.
RATE = 200
ROUNDS = 3


async def measure():
    """The table, and the plot."""
    with Stand() as stand:
        mcp, rest = stand.mcp("mcp"), stand.rest("rest")
        ours = stand.toolway([mcp, rest])
        # mcp-proxy has one child for all its clients.
        on_stdio = stand.toolway([{"name": "stdio", "command": STDIO, "isolation": "shared"}])
        targets = {
            ("MCP over HTTP", "toolway"): ours.target("mcp__echo"),
            ("MCP over HTTP", "FastMCP 4.2.12"): stand.fastmcp(mcp),
            ("MCP over HTTP", "nginx, a plain proxy"): stand.nginx(),
            ("REST", "toolway"): ours.target("rest__echo"),
            ("REST", "FastMCP 4.2.12"): stand.fastmcp(rest),
            ("stdio", "toolway"): on_stdio.target("stdio__echo"),
            ("stdio", "mcp-proxy 0.13"): stand.mcp_proxy(),
        }
        # mcp-proxy refuses these clients, and nginx cannot tell them apart.
        modern = {
            (backend, name, MODERN): replace(target, revision=MODERN)
            for (backend, name), target in targets.items()
            if name.startswith(("toolway", "FastMCP"))
        }
        cost = await cpu_per_call(targets | modern, 1, ROUNDS)
        took = {key: [] for key in ("direct", *targets)}
        for _ in range(ROUNDS):
            for key, target in ({"direct": stand.direct()} | targets).items():
                took[key] = sorted(took[key] + await latencies(target, RATE, 2))
        rows = []
        for key, target in targets.items():
            added = [
                f"{percentile(took[key], share) - percentile(took['direct'], share):.2f}"
                for share in (0.5, 0.99)
            ]
            newer = f"{cost[*key, MODERN]:,.0f}" if (*key, MODERN) in cost else ""
            ratio = f"{cost[key] / cost[key[0], 'toolway']:.3g}"
            rows.append(
                [*key, f"{cost[key]:,.0f}", ratio, newer, *added, f"{megabytes(target.processes):.0f}"]
            )
    head = [
        "Backend",
        "Gateway",
        "CPU, µs",
        "Ratio to toolway",
        "CPU for a 2026-07-28 client, µs",
        "Added P50, ms",
        "Added P99, ms",
        "Memory, MB",
    ]
    return table(head, rows), _plot({key: cost[key] for key in targets})


def _plot(cost):
    size = f'viewBox="0 0 720 {len(cost) * 28 + 50}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">CPU per proxied call, in µs (less is better)</text>',
    ]
    for row, ((backend, gateway), value) in enumerate(cost.items()):
        y, width = 38 + row * 28, 400 * value / max(cost.values())
        colour = "#0b7a75" if gateway == "toolway" else "#9aa5b1"
        parts += [
            f'<text x="250" y="{y + 15}" text-anchor="end">{escape(backend)}: {escape(gateway)}</text>',
            f'<rect x="260" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{266 + width:.1f}" y="{y + 15}">{value:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
