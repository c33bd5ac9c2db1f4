"""What the control plane of `toolway up` knows of the config file, by which status tells that they differ.

`up` reports why the file is not applied, if it is not. The control plane adds what only it can see: that a
resource of the file was since changed by other means. Such a change is told and not undone, because it may
be a revocation. All of this is kept in memory, so that it can be told when the store takes no write.
"""

from collections.abc import Collection, Iterator

from controlplane.admin.writes import Key, named
from controlplane.api.auth import Method, RpcCall
from controlplane.api.roles import OWNER
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import Publisher
from controlplane.state.repository import Repository
from controlplane.state.version import State
from toolway.cluster.members import DEFAULT_IDENTITY_SOURCE
from toolway.v1.follow_pb2 import FileReport, FileReportReply
from toolway.v1.status_pb2 import FileFault


class FollowedFile:
    def __init__(self, config: Repository, publisher: Publisher, cluster: Cluster) -> None:
        self._config, self._publisher, self._cluster = config, publisher, cluster
        self._report: FileReport | None = None
        # Of the file's last apply: its source, the store's id, and the etag of each resource.
        self._source = self._store = ""
        self._etags: dict[Key, str] = {}

    def methods(self) -> dict[str, Method]:
        return {"ReportFile": Method(self._receive, [OWNER])}

    def applied(self, source: str, keys: Collection[Key], state: State) -> None:
        """Hears of every apply, since an admin may also apply the followed file by hand."""
        is_followed = source == self._report.source if self._report else source != DEFAULT_IDENTITY_SOURCE
        if is_followed:
            self._source, self._store = source, state.version.store
            self._etags = {(kind, name): state.tables[kind][name].etag for kind, name in keys}

    def faults(self) -> Iterator[FileFault]:
        report, state = self._report, self._config.state
        if report is None:
            return
        if report.HasField("fault"):
            yield report.fault
        elif not report.source:
            if (former := state.root.followed_source) and (left := state.made_by({former})):
                yield FileFault(
                    problem=f"`up` follows no file, but the store still holds {_listed(left)} from {former}",
                    advice="Start `toolway up` with that file, give them another source with "
                    "`toolway apply --take-over`, or remove them with `toolway delete`.",
                )
        elif self._is_due(report):
            yield FileFault(
                problem="the store was restored or reopened", advice="`up` is applying the file again."
            )
        elif changed := [key for key, etag in self._etags.items() if _etag(state, key) != etag]:
            yield FileFault(
                problem=f"{_listed(sorted(changed))}: changed or deleted since {report.source} was applied",
                advice="Make the same change in the file. The file's next save or apply undoes it otherwise.",
            )

    def _is_due(self, report: FileReport) -> bool:
        last = self._source, self._store
        return bool(report.source) and last != (report.source, self._config.state.version.store)

    async def _receive(self, report: FileReport, call: RpcCall) -> FileReportReply:
        self._report = report
        self._publisher.released.set()
        self._cluster.set_starting(report.starting)
        return FileReportReply(apply_again=self._is_due(report), version=self._config.state.version)


def _etag(state: State, key: Key) -> str:
    return str(getattr(state.tables[key[0]].get(key[1]), "etag", ""))


def _listed(keys: list[Key]) -> str:
    return ", ".join(named(keys))
