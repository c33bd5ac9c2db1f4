"""The commands that run services."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toolway.errors import UserError
from toolway.net.ports import Address
from toolway.options import ControlOptions, RetrievalOptions, WorkerOptions
from toolway_cli.flags import (
    CONTROL_ADDRESS,
    DATA_DIR,
    MCP_ADDRESS,
    RETRIEVAL_ADDRESS,
    Advertise,
    AuditLog,
    Controls,
    DataDir,
    EngineFlags,
    Listen,
    LogLevel,
    MetricsListen,
    PublicUrl,
    ServingFlags,
    StoreFlags,
    TakeOver,
    TlsFlags,
    config_file_here,
    flag,
    split,
)

if TYPE_CHECKING:
    from toolway_cli.up.run import UpOptions


def _plan(
    file: Path | None,
    listen: str,
    data_dir: Path,
    log_level: str,
    store: StoreFlags,
    engines: EngineFlags,
    serving: ServingFlags,
    public_url: str | None = None,
    metrics_listen: str | None = None,
    audit_log: str | None = None,
) -> "UpOptions":
    from toolway.telemetry.logs import set_up_logging
    from toolway_cli.up.run import UpOptions

    set_up_logging("up", log_level)
    address = Address.parse(listen)
    if address.port > 65532:
        raise UserError(f"--listen {listen} leaves no room for the three ports that follow it.")
    control, retrieval, console = (f"127.0.0.1:{address.port + step}" for step in (1, 2, 3))
    # Workers run in the folder of the config file.
    data_dir = data_dir.absolute()
    audit_log = audit_log if audit_log in (None, "-") else os.path.abspath(audit_log or "")
    return UpOptions(
        file=file,
        control=ControlOptions(
            listen=control, data_dir=data_dir, console_listen=console, audit_log=audit_log, **store.options()
        ),
        retrieval=RetrievalOptions(
            listen=retrieval,
            control=(control,),
            token="",
            data_dir=data_dir,
            # The audience of JWTs, which must be the workers'.
            public_url=public_url or f"{'https' if serving.listen_cert else 'http'}://{address}",
            **engines.options(),
        ),
        worker=WorkerOptions(
            listen=str(address),
            control=(control,),
            token="",
            allow_commands=True,
            public_url=public_url,
            metrics_listen=metrics_listen,
            audit_log=audit_log,
            **serving.options(),
        ),
        workers=serving.workers,
        log_level=log_level,
    )


def up(
    file: Annotated[
        Path | None,
        typer.Argument(help="The config file. [default: toolway.yaml, if it exists]", metavar="FILE"),
    ] = None,
    *,
    listen: Listen = MCP_ADDRESS,
    data_dir: DataDir = DATA_DIR,
    take_over: TakeOver = False,
    public_url: PublicUrl = None,
    metrics_listen: MetricsListen = None,
    audit_log: AuditLog = None,
    log_level: LogLevel = "warning",
    serving: ServingFlags,
    engines: EngineFlags,
    store: StoreFlags,
) -> None:
    """Run a whole gateway, and keep it in step with a config file.

    The admin API, search and the console take the three ports after --listen, on loopback.
    """
    from toolway_cli.up.run import up as run

    file = file or config_file_here()
    plan = _plan(
        file, listen, data_dir, log_level, store, engines, serving, public_url, metrics_listen, audit_log
    )
    run(dataclasses.replace(plan, take_over=take_over))


def demo(
    *,
    listen: Listen = MCP_ADDRESS,
    data_dir: Annotated[
        Path | None, flag("The data folder. [default: ~/.local/state/toolway/demo]", "DIR")
    ] = None,
    log_level: LogLevel = "warning",
    engines: EngineFlags,
) -> None:
    """Run a gateway with a bundled REST service and MCP server."""
    from toolway_cli import locate
    from toolway_cli.demo import HINTS, backends
    from toolway_cli.up.run import up as run

    plan = _plan(
        None, listen, data_dir or locate.demo_dir(), log_level, StoreFlags(), engines, ServingFlags()
    )
    with backends() as file:
        run(dataclasses.replace(plan, file=file, source="toolway demo", hints=HINTS))


def control(
    *,
    listen: Listen = CONTROL_ADDRESS,
    data_dir: DataDir = DATA_DIR,
    console_listen: Annotated[str | None, flag("Serve the web console here.", "HOST:PORT")] = None,
    console_url: Annotated[
        str | None, flag("Where browsers reach the console through a proxy.", "URL")
    ] = None,
    advertise: Advertise = None,
    metrics_listen: MetricsListen = None,
    audit_log: AuditLog = None,
    log_level: LogLevel = "info",
    store: StoreFlags,
    links: TlsFlags,
) -> None:
    """Run a control plane, which serves the admin API."""
    from toolway_cli import service

    service.set_up_logging("control", log_level)
    service.run(
        ControlOptions(
            listen=str(Address.parse(listen)),
            data_dir=data_dir,
            console_listen=console_listen,
            console_url=console_url,
            advertise=advertise,
            metrics_listen=metrics_listen,
            audit_log=audit_log,
            tls=links.tls,
            **store.options(),
        )
    )


def worker(
    *,
    listen: Listen = MCP_ADDRESS,
    control: Controls = CONTROL_ADDRESS,
    data_dir: Annotated[
        Path, flag("A local control plane's folder, for the cluster token.", "DIR")
    ] = DATA_DIR,
    allow_commands: Annotated[bool, flag("Run `command` backends.", None, "--allow-commands")] = False,
    public_url: PublicUrl = None,
    peer_listen: Annotated[
        str, flag("Where other workers forward to; port 0 is any.", "HOST:PORT")
    ] = "127.0.0.1:0",
    advertise: Advertise = None,
    metrics_listen: MetricsListen = None,
    audit_log: AuditLog = None,
    log_level: LogLevel = "info",
    serving: ServingFlags,
    links: TlsFlags,
) -> None:
    """Run workers, which serve MCP to agents and call the backends."""
    from toolway_cli import service

    service.set_up_logging("worker", log_level)
    options = WorkerOptions(
        listen=str(Address.parse(listen)),
        control=_controls(control),
        token=_token("cluster", data_dir),
        allow_commands=allow_commands,
        public_url=public_url,
        peer_listen=str(Address.parse(peer_listen)),
        advertise=advertise,
        metrics_listen=metrics_listen,
        audit_log=audit_log,
        tls=links.tls,
        **serving.options(),
    )
    from toolway_cli.up import supervisor

    workers = supervisor.worker_children(options, serving.workers)
    if len(workers) > 1:
        supervisor.run_workers(workers, log_level)
    elif listener := workers[0].listener:
        listener.detach()
        service.run(workers[0].options)


def retrieval(
    *,
    listen: Listen = RETRIEVAL_ADDRESS,
    control: Controls = CONTROL_ADDRESS,
    data_dir: DataDir = DATA_DIR,
    public_url: PublicUrl = None,
    advertise: Advertise = None,
    metrics_listen: MetricsListen = None,
    log_level: LogLevel = "info",
    engines: EngineFlags,
    links: TlsFlags,
) -> None:
    """Run a retrieval service, which answers searches."""
    from toolway_cli import service

    service.set_up_logging("retrieval", log_level)
    service.run(
        RetrievalOptions(
            listen=str(Address.parse(listen)),
            control=_controls(control),
            token=_token("retrieval", data_dir),
            data_dir=data_dir,
            public_url=public_url,
            advertise=advertise,
            metrics_listen=metrics_listen,
            tls=links.tls,
            **engines.options(),
        )
    )


def _controls(listed: str) -> tuple[str, ...]:
    return tuple(str(Address.parse(address)) for address in split([listed]) or [listed])


def _token(name: str, data_dir: Path) -> str:
    from toolway.secrets.cluster_tokens import VARIABLES, load_tokens

    token: str = getattr(load_tokens(data_dir, generate=False), name)
    if not token:
        raise UserError(f"{VARIABLES[name]} is not set. Give it the value that the control plane has.")
    return token
