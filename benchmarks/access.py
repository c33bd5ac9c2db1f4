"""What access control costs at scale, and how soon a revocation holds.

    python -m benchmarks.access [steps] [scale] [revocation]

steps       CPU of authenticate, rights, decide, admit and audit in one process, and of taking a new config.
scale       A worker's CPU per proxied call in two gateways, which take turns: one of each resource, and
            10,000 identities, 1,000 policies and 20,000 tools. Both have a rate limit and an audit log.
revocation  From before the admin call until every worker has ended the caller's open stream and refuses it.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop

from dataplane.routing.rate_limits import Limits
from tests.access.kit import Admin, Backends, Client
from tests.support.gateway import Cluster, Gateway
from tests.support.snapshots import snapshot
from toolway.audit import Audit, CallLine
from toolway.identity import Authenticator
from toolway.policy import Access

# Identities, policies, backends, and tools in each backend.
SIZES = {"small": (1, 1, 1, 1), "large": (10_000, 1000, 20, 1000)}
# The config, how many call in turn, and among how many tools.
CASES = (("small", 1, 1), ("large", 1, 1), ("large", 10_000, 1), ("large", 10_000, 1000))
ROUNDS, CALLS, TURN, CONNECTIONS = 7, 10_000, 1000, 16
WORKERS, REVOCATIONS = 4, 10


def key(number):
    return f"key-{number:040}"


def rules(size):
    identities, policies, backends, _ = SIZES[size]
    return {
        "identities": [
            {"name": f"i{n}", "groups": [f"g{n % policies}"], "api_key": {"value": key(n)}}
            for n in range(identities)
        ],
        "policies": [
            {
                "name": f"p{n}",
                "subjects": [f"group:g{n}"],
                "allow": [f"b{n % backends}__op{n}*", "b0__op0"],
                "deny": ["*__drop*"],
            }
            for n in range(policies)
        ],
        "limits": [{"name": "ample", "rate": "1000000/second"}],
    }


def calls(size, callers, tools):
    """A key and a tool for each call. Each caller uses a tool that its group may."""
    backends = SIZES[size][2]
    numbers = (n % callers for n in range(CALLS))
    return [(key(n), f"b{n % tools % backends}__op{n % tools}") for n in numbers]


def report(times, unit):
    """Rounds are paired, since a shared machine's speed drifts."""
    for (size, callers, tools), values in times.items():
        ratio = statistics.median(mine / base for mine, base in zip(values, times[CASES[0]], strict=True))
        case = f"{size}, {callers:>6,} calling {tools:>5,} tools"
        print(f"  {case}: {statistics.median(values):7.2f} µs {unit}, x{ratio:.2f}")


async def steps():
    configs = {}
    for size, (_, _, backends, tools) in SIZES.items():
        configs[size] = snapshot(
            [f"b{b}__op{t}" for b in range(backends) for t in range(tools)], **rules(size)
        )
    built = {size: (Authenticator(one), Access(one), Limits(one)) for size, one in configs.items()}
    times = {case: [] for case in CASES}
    for _ in range(ROUNDS):
        for case in CASES:
            size = case[0]
            keys, access, limits = built[size]
            work = [(token, configs[size].tools[name]) for token, name in calls(*case)]
            audit, start = Audit(os.devnull), time.process_time()
            for token, tool in work:
                caller = await keys.authenticate(token)
                decision = access.rights(caller).decide(tool, None)
                limits.admit(caller, tool)
                audit.call(CallLine(caller.subject, "tools/call", tool.listed, decision.policy, "ok", 1.0))
            audit.close()
            times[case].append((time.process_time() - start) / CALLS * 1e6)
            assert decision.allowed
    report(times, "for the five steps")
    (keys, access, limits), large = built["large"], configs["large"]
    for kind in ("identities", "policies"):
        changed = snapshot(base=large, **{kind: []})
        getattr(changed, kind).update(list(getattr(large, kind).items())[:-1])
        start = time.process_time()
        Limits(changed, limits)
        Access(changed, access).rights(await Authenticator(changed, None, keys).authenticate(key(0)))
        print(f"  large, one of {kind} deleted: {(time.process_time() - start) * 1e3:.1f} ms to a first call")


class Answering(asyncio.Protocol):
    def connection_made(self, transport):
        self.write = transport.write

    def data_received(self, data):
        reply = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"
        self.write(reply * data.count(b"\r\n\r\n"))


def request(port, token, name):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": name, "arguments": {}, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    return (
        f"POST /mcp HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\nauthorization: Bearer {token}\r\n"
        f"content-type: application/json\r\nmcp-protocol-version: 2026-07-28\r\nmcp-method: tools/call\r\n"
        f"mcp-name: {name}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    ).encode()


async def send(port, requests):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for one in requests:
        writer.write(one)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        assert b'"structuredContent"' in body, body
    writer.close()


async def scale():
    server = await asyncio.get_running_loop().create_server(Answering, "127.0.0.1")
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        gateways = {}
        for size, (_, _, backends, tools) in SIZES.items():
            paths = {f"/{n}": {"get": {"operationId": f"op{n}", "responses": {}}} for n in range(tools)}
            document = json.dumps(
                {"openapi": "3.1.0", "info": {"title": "Things", "version": "1"}, "paths": paths}
            )
            mount = {
                "openapi": "api",
                "files": {"api": base64.b64encode(document.encode()).decode()},
                "urls": [url],
            }
            log = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "audit")
            gateway = gateways[size] = stack.enter_context(
                Gateway({}, flags=["--audit-log", log, "--workers", "1"])
            )
            Admin(gateway).apply(backends=[mount | {"name": f"b{n}"} for n in range(backends)], **rules(size))
        times = {case: [] for case in CASES}
        requests = {case: [request(gateways[case[0]].port, *call) for call in calls(*case)] for case in CASES}
        workers = {size: gateway.services("worker")[0] for size, gateway in gateways.items()}
        for _ in range(1 + ROUNDS):
            spent = dict.fromkeys(CASES, 0.0)
            for at, case in itertools.product(range(0, CALLS, TURN), CASES):
                port, worker, turn = gateways[case[0]].port, workers[case[0]], requests[case][at : at + TURN]
                start = sum(worker.cpu_times()[:2])
                await asyncio.gather(*(send(port, turn[n::CONNECTIONS]) for n in range(CONNECTIONS)))
                spent[case] += sum(worker.cpu_times()[:2]) - start
            for case, seconds in spent.items():
                times[case].append(seconds / CALLS * 1e6)
    report({case: values[1:] for case, values in times.items()}, "per call")
    print(f"  each caller's first call: {times[CASES[-1]][0]:.0f} µs")


async def revocation():
    ada = {"name": "ada", "api_key": {"value": key(0)}}
    policy = {"name": "all", "subjects": ["identity:ada"], "allow": ["*"]}

    def until_cut_off(client, stream):
        for _ in stream.iter_lines():
            pass
        assert client.call("refund")["status"] in (401, 404)
        return time.monotonic()

    with (
        Backends() as backends,
        Cluster({"backends": [backends.config("bank")]}, workers=WORKERS, retrievals=0) as cluster,
        ThreadPoolExecutor(WORKERS) as pool,
    ):
        admin = Admin(cluster)
        for revoked, left in (("key", {"policies": [policy]}), ("policy", {"identities": [ada]})):
            times = []
            for _ in range(REVOCATIONS):
                admin.apply(identities=[ada], policies=[policy])
                waits = []
                for client in (Client(url + "/bank", key(0)) for url in cluster.urls):
                    assert client.text("refund") == "done for anyone"
                    stream = client.http.send(client.http.build_request("GET", client.url), stream=True)
                    waits.append(pool.submit(until_cut_off, client, stream))
                start = time.monotonic()
                admin.apply(wait=False, **left)
                times.append((max(wait.result() for wait in waits) - start) * 1e3)
            print(f"  a {revoked}: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, scale, revocation)}
    for name in sys.argv[1:] or parts:
        print(name, flush=True)
        uvloop.run(parts[name]())
