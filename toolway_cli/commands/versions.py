"""The commands that show who changed the config, and go back."""

from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.flags import DryRun, Json, Target, flag


def versions(
    *,
    limit: Annotated[int, flag("Show this many of the newest.", "N")] = 20,
    as_json: Json = False,
    target: Target,
) -> None:
    """Show who changed what, newest first."""
    from toolway.v1.versions_pb2 import ListVersionsRequest
    from toolway_cli import admin, output
    from toolway_cli.views.applying import summary

    if limit < 1:
        raise UserError("--limit must be at least 1.")
    request = ListVersionsRequest(page_size=min(limit, admin.PAGE_SIZE))
    found = admin.run(target, lambda api: api.call("ListVersions", request)).versions
    if as_json:
        output.say_json([output.as_dict(each, complete=True) | {"number": each.number} for each in found])
    elif not found:
        output.note("No version is kept yet.")
    else:
        rows = [(v.number, v.time.ToJsonString()[:19] + "Z", v.author, summary(v)) for v in found]
        output.table(("version", "time", "author", "changes"), rows, cut=False)


def rollback(
    version: Annotated[
        int, typer.Argument(help="A number from `toolway versions`.", metavar="VERSION", min=1, max=2**63)
    ],
    *,
    dry_run: DryRun = False,
    yes: Annotated[bool, flag("Go ahead without asking.", None, "--yes")] = False,
    revive: Annotated[
        bool, flag("With --yes, also bring back revoked keys, roles and secrets.", None, "--revive")
    ] = False,
    target: Target,
) -> None:
    """Make the config what it was at a version, after showing who would gain access."""
    import sys

    from toolway.v1.versions_pb2 import RollbackRequest
    from toolway_cli import admin, output
    from toolway_cli.views.applying import report

    def send(**fields: Any) -> Any:
        with output.working("Rolling back"):
            return admin.run(
                target, lambda api: api.call("Rollback", RollbackRequest(number=version, **fields))
            )

    plan = send(validate_only=True)
    report(plan.result, dry_run=True)
    for revived in plan.revived:
        output.say(f"Would bring back {revived}, which was revoked")
    if dry_run or not plan.result.changes:
        return
    if yes or not sys.stdin.isatty():
        needed = "--yes --revive" if plan.revived else "--yes"
        if not yes or (plan.revived and not revive):
            raise UserError(f"Nothing was changed. To go ahead, give {needed}.")
    elif not typer.confirm("Go ahead?", err=True):
        raise UserError("Nothing was changed.")
    send(newest=plan.newest, revive=bool(plan.revived))
    output.say(f"Rolled back to version {version}.")
    output.note("Make the same change in your config files. Their next apply undoes it otherwise.")
