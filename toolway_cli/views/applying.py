"""Sends resources to the control plane and says what became of them."""

from collections.abc import Sequence

from toolway.errors import UserError
from toolway.v1.admin_pb2 import ApplyRequest, ApplyResponse, RestoreResponse, WaitForVersionRequest
from toolway.v1.resources_pb2 import ResourceChange, ResourceName, Resources
from toolway.v1.status_pb2 import Status
from toolway.v1.versions_pb2 import Version
from toolway_cli.admin import AdminClient
from toolway_cli.config.folder import Config
from toolway_cli.exits import Failure
from toolway_cli.output import note, say

# Longer lists of names end in a count; --json has them all.
NAMES_SHOWN = 8
# Long enough for a stdio server that is first downloaded.
WAIT_SECONDS = 120


async def apply_file(
    admin: AdminClient, file: Config, resources: Resources, source: str | None = None, **flags: bool
) -> ApplyResponse:
    request = ApplyRequest(resources=resources, source=source or file.source, **flags)
    try:
        response: ApplyResponse = await admin.call("Apply", request)
    except Failure as failure:
        raise Failure(file.locate(str(failure)), failure.code, failure.status) from None
    return response


async def served(
    admin: AdminClient, seconds: int = WAIT_SECONDS, workers: int = 0, retrieval_services: int = 0
) -> Status:
    """Wait until each backend was tried, and the workers and the lexical indexes hold the result."""
    request = WaitForVersionRequest(
        workers=workers, retrieval_services=retrieval_services, backends_tried=True, indexed=True
    )
    request.timeout.seconds = seconds
    status: Status = await admin.call("WaitForVersion", request)
    for member in status.members:
        if member.rejection:
            raise UserError(f"A {member.member.role} process refused the config: {member.rejection}")
    return status


def some(names: Sequence[str], total: int = 0) -> str:
    """`total` is for a list that the control plane has cut short."""
    left_out = (total or len(names)) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {left_out:,} more" if left_out > 0 else "")


def named(resources: Sequence[ResourceName]) -> str:
    return some([f"{resource.kind}/{resource.name}" for resource in resources])


def summary(version: Version) -> str:
    """What a version changed, on one line."""

    def shown(change: ResourceChange) -> str:
        fields = f" ({some(change.fields)})" if change.fields else ""
        return f"{change.verb} {change.kind}/{change.name}{fields}"

    more = version.total_changes - NAMES_SHOWN
    parts = [*map(shown, version.changes[:NAMES_SHOWN]), *[f"and {more:,} more"] * (more > 0)]
    return ", ".join(parts) + (f" [{version.source}]" if version.source else "")


def report(response: ApplyResponse, *, dry_run: bool = False) -> None:
    for done, planned, resources in (
        ("Created", "Would create", response.created),
        ("Updated", "Would update", response.updated),
        ("Deleted", "Would delete", response.deleted),
        ("Kept, though no longer in the file:", "No longer in the file, and not pruned:", response.orphaned),
    ):
        if resources:
            say(f"{planned if dry_run else done} {named(resources)}")
    for updated in response.changes if dry_run else ():
        if updated.fields:
            say(f"{updated.kind}/{updated.name} would change in {', '.join(updated.fields)}")
    if not (response.created or response.updated or response.deleted):
        say("Nothing to change.")
    for change in response.access_changes:
        altered = "meet other conditions on", change.conditions_changed
        for verb, tools in (("gain", change.gained), ("lose", change.lost), altered):
            if tools:
                say(f"{some(change.subjects)} would {verb} {some(tools)}")
        if backends := some(change.gained_backends):
            say(f"{some(change.subjects)} would gain tools of {backends}, once those are known")
    for reach in response.rule_changes:
        verb = {"added": "apply", "removed": "no longer apply", "changed": "apply on other terms"}[
            reach.effect
        ]
        who, what = some(reach.subjects, reach.total_subjects), some(reach.tools, reach.total_tools)
        say(f"{reach.rule} would {verb} to calls of {what} by {who}")
    for warning in response.warnings:
        note(f"Warning: {warning}")


def report_restore(plan: RestoreResponse, *, needs_replace: bool) -> None:
    for verb, resources in (("create", plan.created), ("update", plan.updated), ("delete", plan.deleted)):
        if resources:
            say(f"Would {verb} {named(resources)}")
    if not (plan.created or plan.updated or plan.deleted):
        say("No resource would change.")
    for revived in plan.revived:
        say(f"Would bring back {revived}, which this store has revoked")
    if needs_replace:
        note("The store is not empty, so the restore needs --replace.")
