"""What a call costs through the relay, beside the same call on one worker."""

from dataclasses import replace

import psutil

from benchmarks.gateway.load import Target, cpu_per_call, table
from benchmarks.gateway.stand import KEY, Stand, access
from tests.edge.kit import AT_LAB, edge_worker, wait_for_links, worker_token
from tests.support.gateway import Cluster, wait_until
from tests.support.wire import MODERN, Wire


async def measure():
    with Stand() as stand:
        kinds = {"rest": "REST", "legacy": "MCP without sessions", "stateful": "MCP with sessions"}
        local = [stand.rest(kind) if kind == "rest" else stand.mcp(kind, kind) for kind in kinds]
        relayed = [backend | AT_LAB | {"name": f"far-{backend['name']}"} for backend in local]
        centre = stand.enter_context(
            Cluster(workers=1, retrievals=0, worker_flags=["--audit-log=audit.jsonl"])
        )
        edge = stand.enter_context(edge_worker(centre, worker_token(centre)))
        centre.write({"backends": local + relayed} | access())
        centre.run("apply", centre.file).check_returncode()
        wait_for_links(edge)
        ((port, worker),) = centre.workers.items()
        wanted = {f"{backend['name']}__echo" for backend in local + relayed}
        wait_until(lambda: wanted <= set(Wire(port, MODERN, key=KEY).tool_names()))
        processes = [psutil.Process(process.child.pid) for process in (worker, edge)]
        rows = []
        for kind, label in kinds.items():
            near = Target(port, "/mcp", processes[:1], f"{kind}__echo", token=KEY)
            far = replace(near, processes=processes, tool=f"far-{kind}__echo")
            cost = await cpu_per_call({"near": near, "far": far}, 1, 5)
            rows.append(
                [label, f"{cost['near']:.0f}", f"{cost['far']:.0f}", f"{cost['far'] / cost['near']:.2f}"]
            )
    return table(["Backend", "Local, µs", "Relayed, µs", "Ratio"], rows)
