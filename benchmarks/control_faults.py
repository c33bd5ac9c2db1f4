"""How long after a fault the next change reaches a worker, beside the same change without a fault.

    python -m benchmarks.control_faults

Two control planes run as processes on a three-member etcd. The clock starts at the fault. The change goes to
the control plane that the worker does not use, and is sent again until it is acknowledged.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
import uvloop

from tests.support.control import TOKENS, Client, Follower, allow, eventually
from tests.support.gateway import free_port
from tests.support.servers.etcd import Etcd
from toolway.secrets.cluster_tokens import VARIABLES

ROUNDS = 3
FAULTS = (
    ("nothing", None),
    *itertools.product(("etcd's leader", "an etcd follower", "the control plane"), ("killed", "frozen")),
)


@contextlib.contextmanager
def control_plane(urls: tuple[str, ...]) -> Iterator[tuple[Client, subprocess.Popen[bytes]]]:
    address = f"127.0.0.1:{free_port()}"
    command = [
        Path(sys.executable).with_name("toolway"),
        "control",
        "--listen",
        address,
        "--etcd",
        ",".join(urls),
    ]
    env = os.environ | {variable: getattr(TOKENS, field) for field, variable in VARIABLES.items()}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            yield Client(address), process
        finally:
            process.kill()


async def measure(etcd: Etcd, victim: str, fault: str | None) -> float:
    member = (etcd.leader() + ("follower" in victim)) % 3
    urls = etcd.urls[member:] + etcd.urls[:member]
    with control_plane(urls) as first, control_plane(urls) as second:
        for client, _ in (first, second):
            await client.channel.channel_ready()
        async with Follower(first[0], second[0]) as worker:
            (_, own), (other, _) = (first, second) if worker.subscriber._current == 0 else (second, first)
            name = f"p{time.time_ns()}"
            began = time.perf_counter()
            if "etcd" in victim:
                (etcd.kill if fault == "killed" else etcd.freeze)(member)
            elif fault:
                own.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            while True:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await other.apply(name, policies=[allow(name)])
                    break
            await eventually(lambda: name in worker.snapshot.policies)
            taken = time.perf_counter() - began
    if "etcd" in victim:
        (etcd.start if fault == "killed" else etcd.thaw)(member)
    return taken


async def main() -> None:
    with Etcd(3) as etcd:
        for victim, fault in FAULTS:
            times = [await measure(etcd, victim, fault) for _ in range(ROUNDS)]
            print(f"{victim} {fault or 'fails'}: {min(times):.2f} to {max(times):.2f} s")


if __name__ == "__main__":
    uvloop.run(main())
