"""How long one policy change takes to reach 1 worker and 200, with a small config and a large one.

    python -m benchmarks.config_push [--etcd URL,...]

The control plane is a process of its own. One worker is a real subscriber, which builds each snapshot and its
access rules. The others are simulated: each has its own connection, and acknowledges every delta.
The clock runs from before the admin call until the last worker holds the change.
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import psutil
import uvloop

from toolway.cluster.snapshot import Snapshot
from toolway.cluster.subscriber import Subscriber
from toolway.net import rpc
from toolway.options import MemberOptions, Tls
from toolway.policy import Access
from toolway.secrets.cluster_tokens import REQUIRED, VARIABLES
from toolway.v1 import admin_pb2, config_pb2
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.config_pb2_grpc import ConfigStub
from toolway.v1.status_pb2 import Member, Report

TOKENS = {VARIABLES[field]: secrets.token_hex(16) for field in REQUIRED}
ADMIN, CLUSTER = rpc.bearer(TOKENS["TOOLWAY_ADMIN_TOKEN"]), TOKENS["TOOLWAY_CLUSTER_TOKEN"]
CHANGES = 30
# Identities, policies, backends, and tools in each backend.
SIZES = {"small": (1, 1, 1, 1), "large": (10_000, 1000, 20, 1000)}


def config(identities: int, policies: int, backends: int, tools: int) -> admin_pb2.ApplyRequest:
    request = admin_pb2.ApplyRequest(source="benchmark")
    for n in range(identities):
        request.resources.identities.add(
            name=f"i{n}", groups=[f"g{n % policies}"], api_key={"value": f"key-{n:020}"}
        )
    for n in range(policies):
        request.resources.policies.add(
            name=f"p{n}", subjects=[f"group:g{n}"], allow=[f"b{n % backends}__op{n % tools}*"]
        )
    parameters = [{"name": f"field{k}", "in": "query", "schema": {"type": "string"}} for k in range(6)]
    for n in range(backends):
        operations = (
            {"operationId": f"op{k}", "summary": secrets.token_hex(60), "parameters": parameters}
            for k in range(tools)
        )
        paths = {f"/things{k}": {"get": operation} for k, operation in enumerate(operations)}
        document = json.dumps(
            {"openapi": "3.1.0", "info": {"title": "Things", "version": "1"}, "paths": paths}
        )
        files = {"api.json": document.encode()}
        request.resources.backends.add(
            name=f"b{n}", openapi="api.json", files=files, urls=["http://127.0.0.1:9"]
        )
    return request


class RealWorker:
    def __init__(self, seen: Callable[[], None]) -> None:
        self.seen = seen
        self.access: Access | None = None

    async def apply(self, snapshot: Snapshot) -> None:
        self.access = Access(snapshot, self.access)
        self.seen()

    def report(self) -> Report:
        return Report()


async def simulated_worker(address: str, seen: Callable[[], None]) -> None:
    async with rpc.channel(address, Tls()) as channel:
        call = ConfigStub(channel).Subscribe(metadata=rpc.bearer(CLUSTER), wait_for_ready=True)
        hello = config_pb2.Hello(member=Member(id=secrets.token_hex(6), role="worker"))
        await call.write(config_pb2.FromMember(hello=hello))
        async for message in call:
            if message.HasField("delta") or message.part.last:
                seen()
                await call.write(config_pb2.FromMember(ack=config_pb2.Ack(version=message.delta.version)))
            elif not message.ByteSize():
                await call.write(config_pb2.FromMember(report=Report()))


@contextlib.asynccontextmanager
async def control_plane(etcd: str | None) -> AsyncIterator[tuple[str, Any, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            Path(sys.executable).with_name("toolway"),
            "control",
            "--listen",
            address,
            "--data-dir",
            folder,
        ]
        command += ["--etcd", etcd, "--etcd-prefix", f"/benchmark-{secrets.token_hex(4)}/"] if etcd else []
        with subprocess.Popen(command, env=os.environ | TOKENS, stderr=subprocess.DEVNULL) as process:
            try:
                async with rpc.channel(address, Tls()) as channel:
                    await asyncio.wait_for(channel.channel_ready(), 60)
                    yield address, AdminStub(channel), psutil.Process(process.pid)
            finally:
                process.terminate()


async def measure(size: str, etcd: str | None) -> None:
    seen = asyncio.Semaphore(0)
    async with control_plane(etcd) as (address, admin, process):

        def cpu() -> float:
            return float(sum(process.cpu_times()[:2]))

        request = config(*SIZES[size])
        for label in ("first apply", "unchanged apply"):
            began, spent = time.perf_counter(), cpu()
            await admin.Apply(request, metadata=ADMIN)
            print(f"{size}, {label}: {time.perf_counter() - began:.2f} s, CPU {cpu() - spent:.2f} s")
        options = MemberOptions(listen="", control=(address,), token=CLUSTER)
        subscriber = Subscriber(Member(id="real", role="worker"), options, RealWorker(seen.release))
        workers = [asyncio.create_task(subscriber.run())]
        await seen.acquire()
        medians = []
        for count in (1, 200):
            while len(workers) < count:
                workers.append(asyncio.create_task(simulated_worker(address, seen.release)))
                await seen.acquire()
            await asyncio.sleep(1)
            times, spent = [], cpu()
            for n in range(CHANGES):
                policy = {"name": "p0", "subjects": ["group:g0"], "allow": [f"b0__op{count}x{n}"]}
                began = time.perf_counter()
                await admin.UpdatePolicy(admin_pb2.WritePolicyRequest(policy=policy), metadata=ADMIN)
                for _ in workers:
                    await seen.acquire()
                times.append((time.perf_counter() - began) * 1000)
                await asyncio.sleep(0.05)
            medians.append(statistics.median(times))
            print(
                f"{size}, {count} workers: median {medians[-1]:.1f} ms ({medians[-1] / medians[0]:.1f}x), "
                f"worst {max(times):.1f} ms, control plane CPU {(cpu() - spent) / CHANGES * 1000:.1f} ms"
            )
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


async def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--etcd", help="a scratch etcd, in which the run leaves its keys")
    etcd = parser.parse_args().etcd
    for size in SIZES:
        await measure(size, etcd)


if __name__ == "__main__":
    uvloop.run(main())
