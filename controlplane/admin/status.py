"""The state of the whole cluster, and waiting for it to take up a version."""

import contextlib

import anyio

from controlplane.admin import health
from controlplane.admin.followed_file import FollowedFile
from controlplane.admin.teams import views
from controlplane.api.roles import Scope
from controlplane.catalogs.refresher import Refresher
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import Publisher
from controlplane.errors import TimedOut
from controlplane.state.repository import Repository
from controlplane.store import Full, Unavailable
from toolway.audit import Audit
from toolway.cluster.config_version import ConfigVersion
from toolway.errors import UserError
from toolway.v1.admin_pb2 import WaitForVersionRequest
from toolway.v1.status_pb2 import MemberStatus, Status

# Status is most wanted when the store is down, so it waits only this long for it.
STORE_SECONDS = 1.5
DEFAULT_WAIT_SECONDS = 30
# While waiting: the least time between two looks, and the most.
LOOK_SECONDS = (0.01, 0.1)
MAX_NAMED = 10
# Status tries to write this key for as long as the store is known to be full.
PROBE = "probe"


class Overview:
    def __init__(
        self,
        config: Repository,
        publisher: Publisher,
        cluster: Cluster,
        refresher: Refresher,
        audit: Audit,
        file: FollowedFile,
    ) -> None:
        self._audit, self._file = audit, file
        self._config, self._publisher, self._cluster, self._refresher = config, publisher, cluster, refresher

    async def status(self, scope: Scope) -> Status:
        degraded, store = "", self._config.store
        try:
            with anyio.fail_after(STORE_SECONDS):
                await self._config.latest()
                if store.full:
                    with contextlib.suppress(Full):
                        await store.commit({}, {PROBE: b""})
        except (Unavailable, TimeoutError) as error:
            degraded = f"the store is unavailable: {str(error) or 'it does not answer'}"
        members, unheard = await self._cluster.statuses()
        if unheard and not degraded:
            degraded = f"{unheard} of the other control planes did not report on their members"
        state = self._config.state
        whole = Status(
            version=state.version,
            backends=[self._refresher.status(state.backends[name]) for name in sorted(state.backends)],
            members=members,
            silent_members=self._cluster.silent_members(),
            store=store.kind,
            control_planes=len(self._cluster.others) + 1,
            degraded=degraded,
            store_full=store.full,
            file_faults=self._file.faults(),
            audit_fault=self._audit.fault,
        )
        return health.judge(views.status(whole, scope))

    async def wait(self, request: WaitForVersionRequest, scope: Scope) -> Status:
        seconds = request.timeout.ToNanoseconds() / 1e9 or DEFAULT_WAIT_SECONDS
        if seconds < 0:
            raise UserError("timeout must not be negative.")
        latest = (await self._config.latest()).version
        version = ConfigVersion(request.version or latest)
        if latest.is_behind(version):
            raise UserError(f"This store has no version {version[:100]!r}. Its latest is {latest}.")
        deadline = anyio.current_time() + seconds
        untried = request.backends_tried
        while True:
            heard = self._publisher.heard.next()
            status = await self.status(scope)
            awaited = [backend.name for backend in status.backends if untried and not backend.tried]
            missing = [f"backend {name}" for name in awaited]
            if untried and not missing:
                # An outcome is stored after its catalog, so the latest version holds every tried backend's.
                version, untried = (await self._config.latest()).version, False
            for role, wanted in (("worker", request.workers), ("retrieval", request.retrieval_services)):
                if (count := sum(member.member.role == role for member in status.members)) < wanted:
                    missing.append(f"{wanted - count} more of the role {role}")
            missing += [
                _name(member) for member in status.members if self._lags(member, version, request.indexed)
            ]
            if not missing:
                return status
            if anyio.current_time() >= deadline:
                more = f" and {len(missing) - MAX_NAMED} more" if len(missing) > MAX_NAMED else ""
                raise TimedOut(
                    f"After {seconds:g} s, still waiting for {', '.join(missing[:MAX_NAMED])}{more}."
                )
            await anyio.sleep(LOOK_SECONDS[0])
            with anyio.move_on_after(LOOK_SECONDS[1]):
                await heard.wait()
            with anyio.CancelScope(deadline=deadline):
                await self._until_tried(awaited)

    async def _until_tried(self, names: list[str]) -> None:
        """Looks at one backend at a time, since a whole status costs work for each of them."""

        def is_settled(name: str) -> bool:
            backend = self._config.state.backends.get(name)
            return backend is None or self._refresher.status(backend).tried

        for name in names:
            while not is_settled(name):
                with anyio.move_on_after(LOOK_SECONDS[1]):
                    await self._refresher.changed.next().wait()

    @staticmethod
    def _lags(member: MemberStatus, version: str, indexed: bool) -> bool:
        if member.rejection and not ConfigVersion(member.rejected_version).is_behind(version):
            return False
        held = [member.version]
        if indexed and member.member.role == "retrieval":
            held.append(member.report.index.version)
        return any(ConfigVersion(each).is_behind(version) for each in held)


def _name(status: MemberStatus) -> str:
    member = status.member
    return f"{member.role} {member.listen or member.id} (at {status.version or 'no version'})"
