"""What each kind of call costs."""

import ssl

from benchmarks.gateway.load import MODERN, cpu_per_call, table
from benchmarks.gateway.stand import STDIO, Stand, access
from tests.support.servers.authority import Authority

SIZES = {"100 B": 100, "10 KB": 10_000, "1 MB": 1_000_000, "20 MB": 20_000_000}


async def measure():
    with Stand() as stand:
        issuer = stand.enter_context(Authority())
        secured = {
            "name": "tls",
            "urls": [f"https://127.0.0.1:{stand.port + 1}/legacy/0"],
            "tls": {"ca": {"file": str(stand.pem.ca)}},
        }
        backends = [
            *(stand.mcp(kind, kind) for kind in ("legacy", "stateful", "modern")),
            stand.mcp("guarded"),
            stand.rest("rest"),
            {"name": "stdio", "command": STDIO, "isolation": "shared"},
        ]
        condition = {
            "name": "short",
            "subjects": ["authenticated"],
            "deny": ["guarded__*"],
            "when": "size(args.text) > 99",
        }
        rules = access(condition, issuers=[{"name": "sso", "url": issuer.url, "audiences": ["toolway"]}])
        call = stand.toolway(backends, rules).target
        by_tls = stand.toolway(
            [secured], flags=["--listen-cert", stand.pem.cert, "--listen-key", stand.pem.key]
        )
        targets = {
            "Legacy client, MCP backend without sessions": call("legacy__echo"),
            "Legacy client, MCP backend with sessions": call("stateful__echo"),
            "Legacy client, modern backend": call("modern__echo"),
            "Modern client, modern backend": call("modern__echo", revision=MODERN),
            "Modern client, backend with sessions": call("stateful__echo", revision=MODERN),
            "REST backend": call("rest__echo"),
            "stdio backend, child included": call("stdio__echo"),
            "Through `call_tool`": call("call_tool", inner="legacy__echo"),
            "With a JWT": call("legacy__echo", token=issuer.jwt()),
            "With a condition on the arguments": call("guarded__echo"),
            "With TLS on both sides": by_tls.target(
                "tls__echo", tls=ssl.create_default_context(cafile=stand.pem.ca)
            ),
            "With ten progress messages": call("legacy__echo", arguments={"steps": 10}),
        }
        kinds = await cpu_per_call(targets)
        # Briefly, since one caller may hold only so many sessions.
        opening = {"`initialize` and its notification": call(method="initialize")}
        kinds |= await cpu_per_call(opening, seconds=0.2)
        tools = {
            "MCP over HTTP": "legacy__echo",
            "REST": "rest__echo",
            "stdio, child included": "stdio__echo",
        }
        sized = await cpu_per_call(
            {
                (backend, label): call(tool, arguments={"size": size}, connections=16 if size < 1e6 else 2)
                for backend, tool in tools.items()
                for label, size in SIZES.items()
            }
        )
    by_kind = table(["Call", "CPU, µs"], [[name, f"{cost:,.0f}"] for name, cost in kinds.items()])
    rows = [[backend, *(f"{sized[backend, label]:,.0f}" for label in SIZES)] for backend in tools]
    return f"{by_kind}\n\n{table(['CPU in µs for a result of', *SIZES], rows)}"
