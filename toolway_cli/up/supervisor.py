"""Keeps services running as child processes, and ends them in order."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from toolway.errors import UserError
from toolway.net.ports import Address, shifted, worker_sockets
from toolway.options import MemberOptions, ServiceOptions, WorkerOptions
from toolway.secrets.cluster_tokens import VARIABLES
from toolway_cli.service import BAD_SETUP, stop_signal, until_signalled

log = logging.getLogger(__name__)

# How long a service has to end once it is told to, on top of a worker's drain. Then it is killed.
STOP_SECONDS = 5
# A child that lived this long had started well, and its restart is immediate.
STEADY_SECONDS = 10
# The pauses before restarts of a child that keeps dying young; the last one repeats.
RESTART_PAUSES = (0, 0.2, 0.5, 1, 2, 5)
# A child that fails by itself this often, and never once ran steadily, will not start.
FAILED_STARTS = 3


@dataclasses.dataclass
class Child:
    name: str
    options: ServiceOptions
    # Kept open here, so that connections wait for a restarting worker and are not refused.
    listener: socket.socket | None = None
    cwd: Path | None = None
    process: asyncio.subprocess.Process | None = None

    async def start(self, log_level: str) -> None:
        # A member gets its own token in its options, and has no use for the others.
        hidden = VARIABLES.values() if isinstance(self.options, MemberOptions) else ()
        # In a group of its own, Ctrl-C reaches only the supervisor, which knows the order to stop in.
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "toolway_cli.service", self.name),
            stdin=asyncio.subprocess.PIPE,
            pass_fds=[self.listener.fileno()] if self.listener else [],
            cwd=self.cwd,
            env={name: value for name, value in os.environ.items() if name not in hidden},
            process_group=0,
        )
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps((self.options, log_level)))

    async def keep_running(self, log_level: str) -> None:
        young_deaths, failures, was_steady = 0, 0, False
        while True:
            assert self.process
            started = time.monotonic()
            code = await self.process.wait()
            self.kill()
            if time.monotonic() - started > STEADY_SECONDS:
                young_deaths, was_steady = 0, True
            failures += code > 0
            if not was_steady and (code == BAD_SETUP or failures >= FAILED_STARTS):
                raise UserError(f"The {self.name} process could not start; its message is above.")
            cause = f"signal {-code}" if code < 0 else f"exit code {code}"
            log.warning("The %s process ended with %s. Starting it again.", self.name, cause)
            await asyncio.sleep(RESTART_PAUSES[min(young_deaths, len(RESTART_PAUSES) - 1)])
            young_deaths += 1
            await self.start(log_level)

    async def stop(self) -> None:
        if self.listener:
            self.listener.close()
        if self.process:
            drain = self.options.drain_seconds if isinstance(self.options, WorkerOptions) else 0
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self.process.send_signal(stop_signal(self.options))
                await asyncio.wait_for(self.process.wait(), drain + STOP_SECONDS)
            self.kill()

    def kill(self) -> None:
        """End whatever is left of its process group."""
        process, self.process = self.process, None
        if process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def worker_children(options: WorkerOptions, count: int) -> list[Child]:
    """Workers that share `options.listen`. Each takes the next of any other fixed port."""
    return [
        Child(
            "worker" if count == 1 else f"worker-{index + 1}",
            dataclasses.replace(
                options,
                listen_fd=listener.fileno(),
                peer_listen=shifted(options.peer_listen, index),
                relay_listen=shifted(options.relay_listen, index),
                relay_advertise=options.relay_advertise and shifted(options.relay_advertise, index),
                advertise=options.advertise and shifted(options.advertise, index),
            ),
            listener,
        )
        for index, listener in enumerate(worker_sockets(Address.parse(options.listen), count))
    ]


@contextlib.asynccontextmanager
async def supervised(stages: Sequence[Sequence[Child]], log_level: str) -> AsyncIterator[None]:
    """Start every child at once. On leaving, stop them stage by stage, or all at once if cancelled again."""
    children = [child for stage in stages for child in stage]
    folder = _gather_metrics(children)
    try:
        for child in children:
            await child.start(log_level)
        async with asyncio.TaskGroup() as tasks:
            keepers = [tasks.create_task(child.keep_running(log_level)) for child in children]
            yield
            for keeper in keepers:
                keeper.cancel()
    finally:
        try:
            for stage in stages:
                await asyncio.gather(*(child.stop() for child in stage))
        finally:
            for child in children:
                child.kill()
            if folder:
                folder.cleanup()


def _gather_metrics(children: Sequence[Child]) -> tempfile.TemporaryDirectory[str] | None:
    """Serve every child's metrics on the one port that was asked for. Gives the folder of their sockets."""
    address = next(filter(None, (child.options.metrics_listen for child in children)), None)
    if address is None:
        return None
    from toolway.telemetry.prometheus import TO_SUPERVISOR, serve_children

    folder = tempfile.TemporaryDirectory(prefix="toolway-")
    sockets = {child.name: f"{TO_SUPERVISOR}{folder.name}/{child.name}" for child in children}
    serve_children(address, sockets)
    for child in children:
        child.options = dataclasses.replace(child.options, metrics_listen=sockets[child.name])
    return folder


def run_workers(workers: Sequence[Child], log_level: str) -> None:
    async def run() -> None:
        async with supervised([workers], log_level):
            await asyncio.Event().wait()

    asyncio.run(until_signalled(run()))
