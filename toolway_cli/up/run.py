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
from toolway.secrets.secret_files import secret_file, secrets_folder
from toolway.v1.status_pb2 import Status
from toolway_cli import locate
from toolway_cli.admin import AdminClient, connect
from toolway_cli.exits import Exit, Failure
from toolway_cli.output import count, note, say, working
from toolway_cli.service import until_signalled
from toolway_cli.up.default_identity import DefaultIdentity
from toolway_cli.up.file_sync import FileSync
from toolway_cli.up.last_applied import LastApplied
from toolway_cli.up.search_progress import follow_indexing
from toolway_cli.up.supervisor import Child, supervised, worker_children
from toolway_cli.views.applying import served, some

T = TypeVar("T")

# How long a start stays silent before it says what it is waiting for.
PATIENCE_SECONDS = 15
# How long the addresses are held back, so that they can come with the number of tools.
GREETING_SECONDS = 3
# The gateway counts as ready once none of the backends that it waits for has answered for this long.
HUNG_SECONDS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpOptions:
    """The members' tokens are filled in once the data folder is claimed."""

    file: Path | None
    control: ControlOptions
    retrieval: RetrievalOptions
    worker: WorkerOptions
    workers: int
    log_level: str
    # Owns the file's resources in the store, in place of the file's path.
    source: str | None = None
    # At the start, the file takes over the resources that it shares with another source.
    take_over: bool = False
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
    file_sync = FileSync(plan.file, plan.source, plan.take_over)
    data_dir = plan.control.data_dir
    workers = worker_children(plan.worker, plan.workers)
    for purpose, address in (
        ("the admin API", plan.control.listen),
        ("search", plan.retrieval.listen),
        ("the console", plan.control.console_listen),
    ):
        if address:
            bind(Address.parse(address), purpose).close()
    source = file_sync.file.source if file_sync.file and not plan.source else None
    running = locate.Running(plan.local_url, plan.control.listen, plan.retrieval.listen, source)
    with locate.claim(data_dir, running, lambda: file_sync.has_started):
        # On etcd the control plane refuses to start unless they are all set.
        tokens = load_tokens(data_dir, generate=not plan.control.etcd)
        # Secrets that an earlier release left in the data folder move out, also on etcd.
        secrets_folder(data_dir)
        last = LastApplied(data_dir, tokens.secret_key)
        for worker in workers:
            worker.options = dataclasses.replace(worker.options, token=tokens.cluster)  # type: ignore[call-arg]
            # Commands run where the file is.
            worker.cwd = file_sync.file.folder if file_sync.file else None
        retrieval = Child("retrieval", dataclasses.replace(plan.retrieval, token=tokens.retrieval))
        control = Child("control", dataclasses.replace(plan.control, under_up=True))

        async def run() -> None:
            # Draining workers still search, and hand their sessions to the control plane.
            async with supervised([workers, [retrieval, control]], plan.log_level):
                await _listening(Address.parse(plan.control.listen))
                async with connect([plan.control.listen], tokens.admin, plan.control.tls) as admin:
                    await _serve(plan, admin, file_sync, last)

        asyncio.run(until_signalled(run()))


async def _serve(plan: UpOptions, admin: AdminClient, file_sync: FileSync, last: LastApplied) -> None:
    default = DefaultIdentity(admin, plan.control.data_dir)
    slow = asyncio.get_running_loop().call_later(
        GREETING_SECONDS, say, f"Once the config is applied, MCP is served at {plan.url}"
    )
    with working("Starting"):
        await _patiently(lambda: file_sync.start(admin, default, last))
    slow.cancel()
    async with asyncio.TaskGroup() as tasks:
        # The first report lets the workers have the config.
        tasks.create_task(file_sync.keep_reporting(admin))
        tasks.create_task(file_sync.keep_applied(admin, default, last))
        await _greet_when_ready(plan, admin, file_sync, default)
        _warn_of_exposed_secrets(plan, file_sync)
        await file_sync.mention_other_files(admin)
        await follow_indexing(admin)


async def _greet_when_ready(
    plan: UpOptions, admin: AdminClient, file_sync: FileSync, default: DefaultIdentity
) -> None:
    """A backend that is slow to answer holds back neither the addresses nor, for long, the readiness."""
    awaited: list[str] = []
    has_greeted, last_answer = False, time.monotonic()

    async def look() -> Status:
        nonlocal awaited, has_greeted, last_answer
        try:
            return await served(admin, GREETING_SECONDS, plan.workers, 1)
        except Failure as failure:
            status = await admin.status()
            has_worker = any(one.member.role == "worker" and one.version for one in status.members)
            untried = [backend.name for backend in status.backends if has_worker and not backend.tried]
            if untried != awaited:
                awaited, last_answer = untried, time.monotonic()
            if untried and not has_greeted:
                say(f"\ntoolway is serving, and still waits for the tools of {some(untried)}.\n")
                _print_addresses(plan, file_sync, default.key)
                has_greeted = True
            file_sync.is_ready |= bool(untried) and time.monotonic() - last_answer > HUNG_SECONDS
            if untried:
                raise Failure(f"It waits for the tools of {some(untried)}.", failure.code) from None
            raise

    with working("Starting"):
        status = await _patiently(look)
    file_sync.is_ready = True
    await file_sync.report(admin)
    tools = sum(backend.tools for backend in status.backends)
    say(f"\ntoolway is ready with {count(tools, 'tool')} from {count(len(status.backends), 'backend')}.\n")
    if not has_greeted:
        _print_addresses(plan, file_sync, default.key)
    for backend in status.backends:
        if backend.error:
            note(f"Backend {backend.name} failed: {backend.error}")
    if plan.hints:
        say(plan.hints)
    elif not status.backends:
        say("Nothing is mounted yet. In another terminal: toolway add URL|DOCUMENT|COMMAND")


def _warn_of_exposed_secrets(plan: UpOptions, file_sync: FileSync) -> None:
    """These are files that toolway cannot move, because the config or a flag names their place."""
    file = file_sync.file
    if file and not plan.source and any(backend.command for backend in file_sync.resources.backends):
        own = (secret_file(plan.control.data_dir, file_name(field)) for field in ("admin", "secret_key"))
        paths = sorted(path.resolve() for path in (*file.secret_files, *own) if path.exists())
        if exposed := [str(path) for path in paths if path.is_relative_to(file.folder.resolve())]:
            note(
                f"Warning: `command` backends run in {file.folder}, so one that reads files could hand out "
                f"{some(exposed)}. Keep secrets outside that folder."
            )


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


def _print_addresses(plan: UpOptions, file_sync: FileSync, key: str | None) -> None:
    say(f"  MCP        {plan.url}")
    if key:
        say(f"  Key        {key}")
    variable, file = VARIABLES["admin"], secret_file(plan.control.data_dir, file_name("admin"))
    token = f"${variable}" if os.environ.get(variable) else file
    say(f"  Console    http://{plan.control.console_listen}  (token: {token})")
    say(f"  Admin API  {plan.control.listen}")
    if plan.file and not plan.source:
        say(f"  Watching   {plan.file}")
    server: dict[str, object] = {"type": "http", "url": plan.url}
    # A client that is given a header does not sign its user in.
    if key or not any(issuer.HasField("login") for issuer in file_sync.resources.issuers):
        server["headers"] = {"Authorization": f"Bearer {key or 'YOUR_KEY'}"}
    say("\nPaste this into your MCP client's config:\n")
    say(json.dumps({"mcpServers": {"toolway": server}}, indent=2) + "\n")
