"""`toolway up`: the three services as child processes, fed from a watched config file."""

import asyncio
import dataclasses
import json
import os
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from toolway.net.ports import Address, bind
from toolway.options import ControlOptions, RetrievalOptions, WorkerOptions
from toolway.secrets.cluster_tokens import VARIABLES, file_name, load_tokens
from toolway.v1.admin_pb2 import GetStatusRequest
from toolway.v1.status_pb2 import Status
from toolway_cli import locate
from toolway_cli.admin import connect
from toolway_cli.exits import Exit, Failure
from toolway_cli.output import count, note, say, working
from toolway_cli.service import until_signalled
from toolway_cli.up.default_identity import DefaultIdentity
from toolway_cli.up.file_sync import FileSync
from toolway_cli.up.search_progress import follow_indexing
from toolway_cli.up.supervisor import Child, supervised, worker_children
from toolway_cli.views.applying import served

T = TypeVar("T")

# How long a start stays silent before it says what it is waiting for.
PATIENCE_SECONDS = 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpOptions:
    """The members' tokens and the ready file are filled in once the data folder is claimed."""

    file: Path | None
    control: ControlOptions
    retrieval: RetrievalOptions
    worker: WorkerOptions
    workers: int
    log_level: str
    # Owns the file's resources in the store, in place of the file's path.
    source: str | None = None
    # Printed under the client config.
    hints: str = ""

    @property
    def url(self) -> str:
        public = self.worker.public_url
        return public.rstrip("/").removesuffix("/mcp") + "/mcp" if public else self._direct_url

    @property
    def local_url(self) -> str:
        """For commands on this machine. A certificate holds only for the public name."""
        return self.url if self.worker.listen_tls.cert else self._direct_url

    @property
    def _direct_url(self) -> str:
        host, port = Address.parse(self.worker.listen)
        address = Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        return f"{'https' if self.worker.listen_tls.cert else 'http'}://{address}/mcp"


def up(plan: UpOptions) -> None:
    """The file and the ports are checked before anything is made or started."""
    file_sync = FileSync(plan.file, plan.source)
    data_dir = plan.control.data_dir
    ready_file, applied_file = data_dir / "ready", data_dir / "applied"
    options = dataclasses.replace(plan.worker, ready_file=ready_file, applied_file=applied_file)
    workers = worker_children(options, plan.workers)
    for purpose, address in (
        ("the admin API", plan.control.listen),
        ("search", plan.retrieval.listen),
        ("the console", plan.control.console_listen),
    ):
        if address:
            bind(Address.parse(address), purpose).close()
    source = file_sync.file.source if file_sync.file and not plan.source else None
    with locate.claim(
        data_dir, locate.Running(plan.local_url, plan.control.listen, plan.retrieval.listen, source)
    ):
        # On etcd the control plane refuses to start unless they are all set.
        tokens = load_tokens(data_dir, generate=not plan.control.etcd)
        ready_file.unlink(missing_ok=True)
        applied_file.unlink(missing_ok=True)
        for worker in workers:
            worker.options = dataclasses.replace(worker.options, token=tokens.cluster)  # type: ignore[call-arg]
            # Commands run where the file is.
            worker.cwd = file_sync.file.folder if file_sync.file else None
        retrieval = Child("retrieval", dataclasses.replace(plan.retrieval, token=tokens.retrieval))

        async def run() -> None:
            # Draining workers still search, and hand their sessions to the control plane.
            async with supervised([workers, [retrieval, Child("control", plan.control)]], plan.log_level):
                await _listening(Address.parse(plan.control.listen))
                async with connect([plan.control.listen], tokens.admin, plan.control.tls) as admin:
                    default = DefaultIdentity(admin, data_dir)
                    with working("Starting"):
                        await _patiently(lambda: admin.list("issuers"))
                        await file_sync.start(admin, default)
                        # Until now the store held the last run's config, with keys that may be revoked.
                        applied = await _patiently(lambda: admin.call("GetStatus", GetStatusRequest()))
                        applied_file.write_text(applied.version)
                        status = await _patiently(lambda: served(admin, PATIENCE_SECONDS, plan.workers, 1))
                    ready_file.touch()
                    _greet(plan, status, default.key)
                    await file_sync.mention_other_files(admin)
                    await asyncio.gather(file_sync.keep_applied(admin, default), follow_indexing(admin))

        try:
            asyncio.run(until_signalled(run()))
        finally:
            ready_file.unlink(missing_ok=True)


async def _listening(address: Address) -> None:
    """gRPC's own reconnection backs off, which would add to every start."""
    while True:
        try:
            return socket.create_connection(address).close()
        except ConnectionError:
            await asyncio.sleep(0.02)


async def _patiently(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step of the start for as long as a service or etcd is not there yet."""
    quiet_until = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await step()
        except Failure as failure:
            if failure.code is not Exit.UNREACHABLE:
                raise
            if time.monotonic() >= quiet_until:
                note(f"Still starting. {failure}")
                quiet_until = time.monotonic() + PATIENCE_SECONDS
            await asyncio.sleep(0.05)


def _greet(plan: UpOptions, status: Status, key: str | None) -> None:
    tools = sum(backend.tools for backend in status.backends)
    say(f"\ntoolway is ready with {count(tools, 'tool')} from {count(len(status.backends), 'backend')}.\n")
    say(f"  MCP        {plan.url}")
    if key:
        say(f"  Key        {key}")
    variable, file = VARIABLES["admin"], plan.control.data_dir / file_name("admin")
    token = f"${variable}" if os.environ.get(variable) else file
    say(f"  Console    http://{plan.control.console_listen}  (token: {token})")
    say(f"  Admin API  {plan.control.listen}")
    if plan.file and not plan.source:
        say(f"  Watching   {plan.file}")
    server = {"type": "http", "url": plan.url, "headers": {"Authorization": f"Bearer {key or 'YOUR_KEY'}"}}
    say("\nPaste this into your MCP client's config:\n")
    say(json.dumps({"mcpServers": {"toolway": server}}, indent=2) + "\n")
    for backend in status.backends:
        if backend.error:
            note(f"Backend {backend.name} failed: {backend.error}")
    if plan.hints:
        say(plan.hints)
    elif not status.backends:
        say("Nothing is mounted yet. In another terminal: toolway add URL|DOCUMENT|COMMAND")
