"""`toolway status`: what the gateway is doing, what is wrong with it, and what to do."""

from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.problems import Problem, reports_by_backend
from toolway.secrets.worker_tokens import name_of
from toolway.v1.status_pb2 import BackendReport, BackendStatus, IndexReport, MemberStatus, Status
from toolway_cli import output
from toolway_cli.output import count


def _backend_row(backend: BackendStatus, reports: list[BackendReport]) -> tuple[object, ...]:
    worst = min(reports, key=lambda seen: seen.healthy_replicas, default=BackendReport())
    state = "failing" if backend.error else "ok" if backend.tried else "starting"
    if backend.workers_without_commands and not backend.error:
        state = "degraded"
    if worst.healthy_replicas < worst.replicas:
        state = "degraded" if worst.healthy_replicas else "down"
    return (
        backend.name,
        backend.kind,
        state,
        f"{backend.tools:,}",
        f"{worst.healthy_replicas}/{worst.replicas}" if worst.replicas else "-",
        f"{sum(seen.calls_per_second for seen in reports):.1f}",
        f"{sum(seen.errors_per_second for seen in reports):.1f}",
        f"{max((seen.p99_ms for seen in reports), default=0):.0f}",
    )


def _index(index: IndexReport) -> str:
    if index.downloaded_bytes < index.download_bytes:
        return f"downloading the model, {index.downloaded_bytes / index.download_bytes:.0%}"
    return f"{count(index.tools, 'tool')} indexed, {index.embedded:,} embedded"


def _member_row(status: MemberStatus, version: str) -> tuple[object, ...]:
    member, report = status.member, status.report
    state = "ok" if status.version == version else "behind"
    state = "refused config" if status.rejection else "draining" if report.draining else state
    detail = count(report.sessions, "session") if member.role == "worker" else _index(report.index)
    labels = "".join(f", {key}={value}" for key, value in sorted(member.labels.items()))
    labels += f", token {name_of(member.edge)}" if member.edge else ""
    return (
        member.role,
        member.host,
        member.listen,
        state,
        ConfigVersion(status.version).number,
        detail + labels,
    )


def show(status: Status, found: list[Problem]) -> None:
    tools = count(sum(backend.tools for backend in status.backends), "tool")
    planes = count(status.control_planes, "control plane")
    output.say(f"Config version {ConfigVersion(status.version).number} in {status.store}; {planes}; {tools}.")
    if status.backends:
        reports = reports_by_backend(status)
        output.say()
        output.table(
            ("backend", "kind", "state", "tools", "replicas", "calls/s", "errors/s", "p99 ms"),
            [_backend_row(backend, reports[backend.name]) for backend in status.backends],
        )
    if status.members:
        output.say()
        rows = sorted(_member_row(member, status.version) for member in status.members)
        output.table(("member", "host", "address", "state", "version", "detail"), rows)
    for each in found:
        output.say(
            f"\n{'Problem' if each.serious else 'Notice'}: {each.about}: {each.problem}\n  {each.advice}"
        )
