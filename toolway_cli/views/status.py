"""`toolway status`: what the gateway is doing, what is wrong with it, and what to do."""

from toolway.cluster.config_version import ConfigVersion
from toolway.secrets.worker_tokens import name_of
from toolway.v1.admin_pb2 import Overview
from toolway.v1.status_pb2 import BackendStatus, IndexReport, MemberStatus
from toolway_cli import output
from toolway_cli.output import count


def _backend_row(backend: BackendStatus) -> tuple[object, ...]:
    traffic = backend.traffic
    return (
        backend.name,
        backend.kind,
        backend.state,
        f"{backend.tools:,}",
        f"{traffic.healthy_replicas}/{traffic.replicas}" if traffic.replicas else "-",
        f"{traffic.calls_per_second:.1f}",
        f"{traffic.errors_per_second:.1f}",
        f"{traffic.p99_ms:.0f}" if traffic.calls else "-",
    )


def _index(index: IndexReport) -> str:
    if index.downloaded_bytes < index.download_bytes:
        return f"downloading the model, {index.downloaded_bytes / index.download_bytes:.0%}"
    return f"{count(index.tools, 'tool')} indexed, {index.embedded:,} embedded"


def _member_row(status: MemberStatus) -> tuple[object, ...]:
    member, report = status.member, status.report
    detail = count(report.sessions, "session") if member.role == "worker" else _index(report.index)
    labels = "".join(f", {key}={value}" for key, value in sorted(member.labels.items()))
    labels += f", token {name_of(member.edge)}" if member.edge else ""
    return (
        member.role,
        member.host,
        member.listen,
        status.state,
        ConfigVersion(status.version).number,
        detail + labels,
    )


def show(overview: Overview) -> None:
    status = overview.status
    tools = count(sum(backend.tools for backend in status.backends), "tool")
    planes = count(status.control_planes, "control plane")
    output.say(f"Config version {ConfigVersion(status.version).number} in {status.store}; {planes}; {tools}.")
    if status.backends:
        output.say()
        output.table(
            ("backend", "kind", "state", "tools", "replicas", "calls/s", "errors/s", "p99 ms"),
            [_backend_row(backend) for backend in status.backends],
        )
    if status.members:
        output.say()
        rows = sorted(_member_row(member) for member in status.members)
        output.table(("member", "host", "address", "state", "version", "detail"), rows)
    for each in overview.problems:
        output.say(
            f"\n{'Problem' if each.serious else 'Notice'}: {each.about}: {each.problem}\n  {each.advice}"
        )
