"""Puts the control plane together and runs it."""

import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from controlplane import soundness
from controlplane.admin import health
from controlplane.admin.accounts import AccountMethods
from controlplane.admin.calls import CallMethods
from controlplane.admin.followed_file import FollowedFile
from controlplane.admin.inspector import Inspector
from controlplane.admin.personal import PersonalTools
from controlplane.admin.queries import ConsoleMethods
from controlplane.admin.service import AdminService
from controlplane.admin.status import Overview
from controlplane.admin.trials import Trials
from controlplane.admin.writes import Writer
from controlplane.api.auth import CLUSTER, EDGE, RETRIEVAL, Authorizer, Method
from controlplane.catalogs import collector
from controlplane.catalogs.mounts import Mounts
from controlplane.catalogs.refresher import Refresher
from controlplane.cluster.approvals.service import ApprovalsService
from controlplane.cluster.credentials import CredentialsService
from controlplane.cluster.edge.tokens import WorkerTokens
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import Publisher
from controlplane.cluster.sessions import Sessions
from controlplane.cluster.sign_in.service import SignInsService
from controlplane.history.service import History
from controlplane.state.callers import Callers
from controlplane.state.repository import Repository
from controlplane.state.vault import Vault
from controlplane.store import Refused, Store, Unavailable
from controlplane.store.etcd import EtcdStore
from controlplane.store.sqlite import SqliteStore
from toolway.audit import Audit
from toolway.cluster.members import advertised
from toolway.cluster.problems import DOWN, FAILING
from toolway.cluster.retrieval import RetrievalClient
from toolway.cluster.timings import TIMINGS, Timings
from toolway.errors import UserError
from toolway.net import rpc
from toolway.net.ports import Address
from toolway.options import ControlOptions
from toolway.secrets.cluster_tokens import DATABASE, REQUIRED, VARIABLES, ClusterTokens, load_tokens, values
from toolway.telemetry import metrics
from toolway.v1 import (
    admin_pb2,
    approvals_pb2,
    config_pb2,
    credentials_pb2,
    follow_pb2,
    history_pb2,
    sessions_pb2,
    sign_in_pb2,
    trial_pb2,
    worker_tokens_pb2,
)

log = logging.getLogger(__name__)

SERVICES = tuple(
    f"toolway.v1.{name}"
    for name in (
        "Admin",
        "Approvals",
        "Config",
        "Sessions",
        "Credentials",
        "History",
        "SignIns",
        "Trials",
        "WorkerTokens",
    )
)
# Lets a write that is under way send its reply.
STOP_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class ControlPlane:
    port: int
    config: Repository
    sessions: Sessions


async def serve(options: ControlOptions) -> None:
    async with running(options) as plane:
        log.info(
            "Control plane on %s, config %s in %s",
            Address.parse(options.listen)._replace(port=plane.port),
            plane.config.state.version,
            plane.config.store.kind,
        )
        await anyio.sleep_forever()


@contextlib.asynccontextmanager
async def running(
    options: ControlOptions, tokens: ClusterTokens | None = None, timings: Timings = TIMINGS
) -> AsyncIterator[ControlPlane]:
    """A control plane that serves while the block lasts."""
    async with contextlib.AsyncExitStack() as stack:
        # The port comes first, so that a second start fails before it touches anything.
        server, port = rpc.server(
            options.listen, options.tls, SERVICES, knows=lambda context: authorizer.knows(context)
        )
        tokens = tokens or _tokens(options)
        vault = Vault(tokens.secret_key)
        audit = stack.enter_context(contextlib.closing(Audit(options.audit_log)))
        authorizer: Authorizer = Authorizer(tokens, audit)
        store = _store(options, timings)
        stack.push_async_callback(_shielded, store.aclose)
        config = Repository(store, vault)
        mounts = Mounts(config)
        writer = Writer(config, mounts)
        await _open(config, writer, audit, _mark(options), timings.store_wait)

        sign_ins = SignInsService(config, audit, options.console_url)
        authorizer.callers = Callers(config, sign_ins.records.ended)
        publisher = Publisher(config, held=options.under_up, timings=timings)
        cluster = Cluster(store, publisher, starting=options.under_up, timings=timings)
        authorizer.edges = worker_tokens = WorkerTokens(store, cluster)
        file = FollowedFile(config, publisher, cluster)
        refresher = Refresher(config, mounts, publisher, cluster, audit)
        sessions = Sessions(store, cluster, publisher)
        overview = Overview(config, publisher, cluster, refresher, audit, file)
        trials = Trials(config, cluster)
        personal = PersonalTools(trials)
        admin = AdminService(config, mounts, writer, refresher, overview, file, Inspector(config), personal)
        _export_readings(config, cluster, refresher, publisher)
        retrieval = RetrievalClient(lambda: cluster.members.values(), options.tls)
        stack.push_async_callback(_shielded, retrieval.close)
        console = ConsoleMethods(
            config, admin.overview, admin.inspector, cluster, trials, personal, retrieval, tokens.retrieval
        )
        approvals = ApprovalsService(config)
        history = History(
            options, config, cluster, advertised(options.listen, port, options.advertise), tokens
        )
        calls = CallMethods(history, config, admin.inspector)
        accounts = AccountMethods(admin.inspector, trials)
        admin_handler = authorizer.handler(
            admin_pb2.DESCRIPTOR.services_by_name["Admin"],
            admin.methods()
            | console.methods()
            | calls.methods()
            | accounts.methods()
            | approvals.admin_methods(),
        )
        if options.console_listen:
            from controlplane.console.sign_in import SignIn
            from controlplane.console.web import serving

            await stack.enter_async_context(
                serving(admin_handler, SignIn(config, cluster, sign_ins), options)
            )
        credentials = CredentialsService(config)
        roles = {CLUSTER: "worker", EDGE: "worker", RETRIEVAL: "retrieval"}
        subscribe = Method(
            lambda _, call: publisher.subscribe(roles[call.role], call.context, call.edge), roles
        )
        server.add_generic_rpc_handlers(
            [
                admin_handler,
                authorizer.handler(
                    approvals_pb2.DESCRIPTOR.services_by_name["Approvals"], approvals.methods()
                ),
                authorizer.handler(follow_pb2.DESCRIPTOR.services_by_name["Follow"], file.methods()),
                authorizer.handler(history_pb2.DESCRIPTOR.services_by_name["History"], history.methods()),
                authorizer.handler(sign_in_pb2.DESCRIPTOR.services_by_name["SignIns"], sign_ins.methods()),
                authorizer.handler(trial_pb2.DESCRIPTOR.services_by_name["Trials"], trials.methods()),
                authorizer.handler(
                    config_pb2.DESCRIPTOR.services_by_name["Config"], {"Subscribe": subscribe}
                ),
                authorizer.handler(sessions_pb2.DESCRIPTOR.services_by_name["Sessions"], sessions.methods()),
                authorizer.handler(
                    worker_tokens_pb2.DESCRIPTOR.services_by_name["WorkerTokens"], worker_tokens.methods()
                ),
                authorizer.handler(
                    credentials_pb2.DESCRIPTOR.services_by_name["Credentials"], credentials.methods()
                ),
            ]
        )
        stack.push_async_callback(_shielded, cluster.leave)
        try:
            async with anyio.create_task_group() as tasks:
                for part in (
                    config,
                    publisher,
                    cluster,
                    refresher,
                    sessions,
                    sign_ins,
                    credentials,
                    approvals,
                    history,
                ):
                    tasks.start_soon(part.run)
                tasks.start_soon(worker_tokens.run)
                tasks.start_soon(collector.run, config, timings)
                await worker_tokens.loaded.wait()
                await server.start()
                try:
                    yield ControlPlane(port, config, sessions)
                finally:
                    tasks.cancel_scope.cancel()
                    await _shielded(server.stop, STOP_SECONDS)
        except ExceptionGroup as group:
            # Such as a UserError: another plane moved the store to a key or format that this one lacks.
            raise group.exceptions[0] from group.exceptions[0].__cause__


def _export_readings(
    config: Repository, cluster: Cluster, refresher: Refresher, publisher: Publisher
) -> None:
    def backends_in(state: str) -> dict[str, float]:
        return health.backends_in(state, (link.status for link in publisher.links.values()))

    def failing() -> dict[str, float]:
        outcomes = ((name, refresher.outcomes.get(name)) for name in config.state.backends)
        return {name: bool(outcome and outcome.error) for name, outcome in outcomes}

    metrics.config_version(lambda: config.state.version.number)
    metrics.reading("toolway.store.reachable", "1 while the store answers.", lambda: not cluster.cut_off)
    metrics.reading("toolway.catalog.failing", "1 if the last refresh failed.", failing, "toolway.backend")
    for state in (DOWN, FAILING):
        about = f"1 while a worker of this control plane sees the backend {state}."
        metrics.reading(f"toolway.backend.{state}", about, partial(backends_in, state), "toolway.backend")
    metrics.reading(
        "toolway.silent.members", "Members that stopped reporting.", lambda: len(publisher.silent)
    )


def _tokens(options: ControlOptions) -> ClusterTokens:
    tokens = load_tokens(None if options.etcd else options.data_dir, generate=not options.etcd)
    if unset := [VARIABLES[field] for field in REQUIRED if not values(getattr(tokens, field))]:
        raise UserError(
            f"Set {', '.join(unset)}, each to the same value on every control plane. "
            "Make one with `openssl rand -hex 32`."
        )
    return tokens


def _store(options: ControlOptions, timings: Timings) -> Store:
    if not options.etcd:
        return SqliteStore(options.data_dir / DATABASE)
    return EtcdStore(
        options.etcd, options.etcd_prefix, options.etcd_tls, options.etcd_user, options.etcd_password, timings
    )


def _mark(options: ControlOptions) -> Path | None:
    """The file that says that the store has held a config.

    A cluster's control plane needs a data folder only for its history, and so has no mark without that.
    """
    if not options.etcd:
        return options.data_dir / "store-in-use"
    place = hashlib.sha256(f"{sorted(options.etcd)} {options.etcd_prefix}".encode()).hexdigest()[:8]
    return options.data_dir / f"store-in-use-{place}" if options.under_up or not options.history else None


async def _open(config: Repository, writer: Writer, audit: Audit, mark: Path | None, patience: float) -> None:
    deadline = anyio.current_time() + patience
    while True:
        try:
            await soundness.check(config.store, mark)
            if (await config.latest()).root.key_fingerprint != config.vault.fingerprint:
                audit.admin(
                    "control plane", "RotateKeys", "keys", version=str((await writer.rotate_keys()).version)
                )
                log.warning("The store is now encrypted under the first key of TOOLWAY_SECRET_KEY")
            return soundness.remember(mark)
        except Unavailable as error:
            if isinstance(error, Refused) or not config.store.shared or anyio.current_time() > deadline:
                raise UserError(f"Cannot use the store: {error}") from None
            log.warning("Waiting for the store: %s", error)


async def _shielded(close: Callable[..., Awaitable[object]], *arguments: object) -> None:
    with anyio.CancelScope(shield=True):
        await close(*arguments)
