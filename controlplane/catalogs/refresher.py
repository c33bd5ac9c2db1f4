"""Reads each backend's document URL or tool list: at first, on a schedule, after a failure, and when told to.

Of the control planes that could do it, the one that a hash picks keeps a backend's schedule. The outcome goes
to the store, where every plane's status finds it.
"""

import asyncio
import hashlib
import logging
import math
import random
import time
from dataclasses import dataclass

import anyio
import anyio.abc

from controlplane.catalogs.mounts import Mounts, id_of
from controlplane.catalogs.refresh import Attempts
from controlplane.cluster.deltas import Entitlement
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import MemberStream, Publisher
from controlplane.errors import Aborted, FailedPrecondition, TimedOut
from controlplane.signals import Signal
from controlplane.state.repository import Repository
from controlplane.state.validation import has_document_url, kind_of
from controlplane.store import Entry, Unavailable, follow
from toolway.audit import Audit
from toolway.cluster.members import Placement
from toolway.cluster.subscriber import DISCOVERY_SECONDS
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_NO_WORKER, BackendStatus
from toolway.v1.stored_pb2 import RefreshOutcome

log = logging.getLogger(__name__)

OUTCOMES = "refreshes/"
# Without `refresh`. A command is not started merely to be asked, and says when its tools change.
DEFAULT_SECONDS = {"openapi": 3600.0, "mcp": 300.0, "command": math.inf}
# After a failure the pause grows from the first to the second. A command costs more to try than a URL.
RETRY_SECONDS = {"openapi": (2, 60), "mcp": (0.25, 10), "command": (1, 60)}
# A backend that keeps saying that its tools changed is asked no more often than the first value. Some say so
# to each new session, so every needless look doubles the pause, up to the second.
STALE_SECONDS = (0.25, 4)
# After a restart, a backend whose stored catalog was good counts as untried for at most this long.
RECHECK_SECONDS = 0.5
# Bounds the documents in memory, and the connections and child processes on workers, at one time.
MAX_PARALLEL = {"openapi": 8, "mcp": 100, "command": 16}
# The search for due jobs reads them all. A rest before it lets the jobs that end together share one search.
REST_SECONDS_PER_JOB = 0.0002


@dataclass
class _Job:
    etag: str
    due: float = 0
    failures: int = 0
    calm: float = STALE_SECONDS[0]
    # When the first attempt of this process began, and when the last finished one began and ended.
    first_began: float = math.inf
    began: float = -math.inf
    ended: float = -math.inf
    # When an attempt last ended without an outcome.
    aborted: float = -math.inf
    # Someone asked this plane, so the job runs here whoever keeps the schedule.
    asked: bool = False
    # An admin asked, so the job runs although the backend has used up its budget of writes.
    forced: bool = False
    # The worker that saw the change, whose replica is sure to show it.
    witness: MemberStream | None = None
    # Set while it runs.
    scope: anyio.CancelScope | None = None


class Refresher:
    def __init__(
        self, config: Repository, mounts: Mounts, publisher: Publisher, cluster: Cluster, audit: Audit
    ) -> None:
        self.outcomes: dict[str, RefreshOutcome] = {}
        self.changed = Signal()
        self._config, self._publisher, self._cluster = config, publisher, cluster
        self._attempts = Attempts(config, mounts, publisher, audit)
        self._budget = mounts.budget
        self._jobs: dict[str, _Job] = {}
        self._wake = asyncio.Event()
        self._turns = {kind: anyio.Semaphore(count) for kind, count in MAX_PARALLEL.items()}
        # The backends that this process found in the store, which may have changed while nobody looked.
        self._inherited = {backend.etag for backend in config.state.backends.values()}
        publisher.on_stale = self._stale
        cluster.listeners["refresh"] = lambda name: self._ask(name.decode())

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow, self._config.store, OUTCOMES, self._receive)
            tasks.start_soon(self._wake_on, self._config.changed)
            tasks.start_soon(self._wake_on, self._cluster.changed)
            while True:
                self._wake.clear()
                with anyio.move_on_after(self._start_due(tasks)):
                    await self._wake.wait()
                await asyncio.sleep(REST_SECONDS_PER_JOB * len(self._jobs))

    async def refresh_now(self, backend: Backend) -> None:
        if not _can_refresh(backend):
            raise FailedPrecondition(f"The document of {backend.name} is a file. Apply it again instead.")
        if not self._planes(backend):
            raise FailedPrecondition(f"Cannot refresh {backend.name}: {_no_worker(backend)}.")
        store = self._config.store
        if self._cluster.id in self._planes(backend):
            asked = time.monotonic()
            self._ask(backend.name)
            job = self._job(backend)
            done = await self.changed.until(
                lambda: self._jobs.get(backend.name) is not job or job.began >= asked,
                DISCOVERY_SECONDS,
            )
        else:
            before = self.outcomes.get(backend.name)
            await store.commit({}, self._cluster.note("refresh", backend.name.encode()))
            done = await self.changed.until(
                lambda: self.outcomes.get(backend.name) != before, DISCOVERY_SECONDS
            )
        if not done:
            raise TimedOut(f"{backend.name} was not refreshed within {DISCOVERY_SECONDS} s.")

    def status(self, backend: Backend) -> BackendStatus:
        mount = self._config.state.mount(backend.name)
        status = BackendStatus(
            name=backend.name,
            kind=kind_of(backend),
            tools=mount.tools,
            skipped=mount.skipped,
            pending_change=""
            if mount.rejected_change == mount.pending_change
            else id_of(mount.pending_change),
        )
        outcome = self.outcomes.get(backend.name)
        if outcome and outcome.etag == backend.etag and not self._blames_a_changed_rule(backend):
            status.error, status.error_kind = outcome.error, outcome.error_kind
            status.refresh_time.CopyFrom(outcome.time)
            if outcome.paused_until.seconds > time.time():
                status.paused_until.CopyFrom(outcome.paused_until)
        elif backend.openapi:
            status.refresh_time.CopyFrom(backend.metadata.update_time)
        status.tried = status.HasField("refresh_time") and not self._is_rechecking(backend, status)
        if not self._planes(backend):
            status.error, status.error_kind = _no_worker(backend), ERROR_KIND_NO_WORKER
            status.tried = any(member.role == "worker" for member in self._cluster.members.values())
        elif backend.command:
            status.workers_without_commands.extend(
                member.listen
                for member in self._cluster.members.values()
                if member.role == "worker"
                and not member.allow_commands
                and Placement.of(member)._replace(allow_commands=True).serves(backend)
            )
        return status

    def _blames_a_changed_rule(self, backend: Backend) -> bool:
        if not (outcome := self.outcomes.get(backend.name)) or not outcome.rule:
            return False
        kind, _, name = outcome.rule.partition("/")
        return getattr(self._config.state.tables[kind].get(name), "etag", "") != outcome.rule_etag

    def _is_rechecking(self, backend: Backend, status: BackendStatus) -> bool:
        if not (backend.etag in self._inherited and _can_refresh(backend) and self._is_mine(backend)):
            return False
        job = self._job(backend)
        if job.ended > -math.inf or job.due == math.inf:
            return False
        return (
            bool(status.error) and not status.tools
        ) or time.monotonic() - job.first_began < RECHECK_SECONDS

    def _job(self, backend: Backend) -> _Job:
        job = self._jobs.get(backend.name)
        if job is None or job.etag != backend.etag:
            self._drop(backend.name)
            job = self._jobs[backend.name] = _Job(backend.etag)
            is_new = (
                backend.etag not in self._inherited
                and backend.metadata.create_time == backend.metadata.update_time
            )
            # The apply that made a backend fetched its document.
            if backend.openapi and (is_new or _interval(backend) == math.inf):
                job.due = time.monotonic() + _interval(backend)
        return job

    def _drop(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            if job.scope:
                job.scope.cancel()
            self.changed.fire()

    def _planes(self, backend: Backend) -> list[str]:
        """The control planes that can refresh a backend."""
        members = self._cluster.others | {
            self._cluster.id: [link.member for link in self._publisher.links.values()]
        }
        return [
            plane
            for plane, connected in members.items()
            if backend.openapi or any(Entitlement.of(member).serves(backend) for member in connected)
        ]

    def _is_mine(self, backend: Backend) -> bool:
        def rank(plane: str) -> bytes:
            return hashlib.sha256(f"{plane}/{backend.name}".encode()).digest()

        return max(self._planes(backend), key=rank, default=None) == self._cluster.id

    def _start_due(self, tasks: anyio.abc.TaskGroup) -> float:
        """Gives the seconds until the next job is due."""
        backends, now, wait = self._config.state.backends, time.monotonic(), math.inf
        for name in self._jobs.keys() - backends.keys():
            self._drop(name)
        for backend in filter(_can_refresh, backends.values()):
            job = self._job(backend)
            if job.scope:
                continue
            if self._blames_a_changed_rule(backend):
                job.due = min(job.due, max(job.ended, job.aborted) + STALE_SECONDS[0])
            # Settings that an admin has just written are always tried.
            is_free = job.forced or job.ended == -math.inf
            if (pause := max(job.due - now, 0 if is_free else self._budget.pause(backend.name))) > 0:
                wait = min(wait, pause)
            elif self._is_mine(backend) or (job.asked and self._cluster.id in self._planes(backend)):
                job.scope, job.first_began = anyio.CancelScope(), min(job.first_began, now)
                tasks.start_soon(self._run_job, backend, job, job.scope)
        return wait

    async def _run_job(self, backend: Backend, job: _Job, scope: anyio.CancelScope) -> None:
        first, last = RETRY_SECONDS[kind_of(backend)]
        began, was_asked, job.asked = time.monotonic(), job.asked, False
        was_forced, job.forced = job.forced, False
        before = self._config.state.mount(backend.name)
        with scope:
            try:
                async with self._turns[kind_of(backend)]:
                    witness, job.witness = job.witness, None
                    outcome = await self._attempts.make(backend, witness)
                await self._record(backend, outcome, is_news=was_asked or not job.failures)
            except (Aborted, Unavailable):
                job.asked |= was_asked
                job.forced |= was_forced
                pause, job.aborted = first, time.monotonic()
            else:
                job.failures = job.failures + 1 if outcome.error else 0
                job.began, job.ended = began, time.monotonic()
                was_needless = was_asked and self._config.state.mount(backend.name) == before
                job.calm = min(2 * job.calm, STALE_SECONDS[1]) if was_needless else STALE_SECONDS[0]
                pause = min(first * 1.5 ** min(job.failures - 1, 20), last) if outcome.error else math.inf
                pause = job.calm if job.asked else min(pause, _interval(backend) * random.uniform(0.9, 1))
            job.due, job.scope = time.monotonic() + pause, None
            self._wake.set()
            self.changed.fire()

    async def _record(self, backend: Backend, outcome: RefreshOutcome, is_news: bool) -> None:
        """A backend that keeps failing in the same way writes nothing more."""
        before = self.outcomes.get(backend.name, RefreshOutcome())
        outcome.etag, error = backend.etag, outcome.error
        if is_news or (before.etag, before.error, before.rule_etag) != (
            backend.etag,
            error,
            outcome.rule_etag,
        ):
            outcome.time.FromNanoseconds(time.time_ns())
            if pause := self._budget.pause(backend.name):
                outcome.paused_until.seconds = math.ceil(time.time() + pause)
            await self._config.store.commit({}, {OUTCOMES + backend.name: outcome.SerializeToString()})
            self.outcomes[backend.name] = outcome
            if error:
                log.warning("Could not list the tools of %s, and will try again: %s", backend.name, error)

    def _stale(self, name: str, link: MemberStream) -> None:
        backend = self._config.state.backends.get(name)
        if backend and not backend.openapi and link.audience.serves(backend):
            self._job(backend).witness = link
            self._ask(name, self._job(backend).calm, forced=False)

    def _ask(self, name: str, pause: float = 0, forced: bool = True) -> None:
        if backend := self._config.state.backends.get(name):
            job = self._job(backend)
            job.forced |= forced
            job.asked, job.due = True, min(job.due, job.ended + pause)
            self._wake.set()

    def _receive(self, entries: list[Entry], whole: bool) -> None:
        if whole:
            self.outcomes = {}
        for entry in entries:
            name = entry.key.removeprefix(OUTCOMES)
            if entry.deleted:
                self.outcomes.pop(name, None)
            else:
                self.outcomes[name] = RefreshOutcome.FromString(entry.value)
        self.changed.fire()

    async def _wake_on(self, signal: Signal) -> None:
        while True:
            await signal.next().wait()
            self._wake.set()


def _can_refresh(backend: Backend) -> bool:
    return not backend.openapi or has_document_url(backend)


def _interval(backend: Backend) -> float:
    if backend.HasField("refresh"):
        return backend.refresh.ToNanoseconds() / 1e9 or math.inf
    return DEFAULT_SECONDS[kind_of(backend)]


def _no_worker(backend: Backend) -> str:
    needs = [f"--label {name}={value}" for name, value in sorted(backend.workers.items())]
    needs += ["--allow-commands"] if backend.command else []
    return f"no worker with {' '.join(needs)} is connected" if needs else "no worker is connected"
