"""The commands that change and show what the gateway holds."""

from pathlib import Path
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.flags import DryRun, Json, Target, flag


def apply(
    file: Annotated[Path, typer.Argument(help="The config file.", metavar="FILE")],
    *,
    dry_run: DryRun = False,
    prune: Annotated[bool, flag("Delete what this file made and no longer holds.", None, "--prune")] = False,
    keep: Annotated[bool, flag("Keep what this file made and no longer holds.", None, "--keep")] = False,
    source: Annotated[
        str | None, flag("Names the file in the store. [default: its full path]", "NAME")
    ] = None,
    wait: Annotated[bool, flag("Return only when every member serves the result.", None, "--wait")] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Make the gateway hold a config file, all or nothing."""
    from toolway_cli import admin, output
    from toolway_cli.applying import apply_file, report, served
    from toolway_cli.config.file import ConfigFile

    if prune and keep:
        raise UserError("Give --prune or --keep, not both.")
    config = ConfigFile(file)

    async def work(api: admin.Admin) -> Any:
        response = await apply_file(
            api, config, resources, source, validate_only=dry_run, prune=prune, keep=keep
        )
        if wait and not dry_run:
            await served(api)
        return response

    with output.working(f"Applying {file}"):
        resources = config.load()
        response = admin.run(target, work)
    if as_json:
        output.say_json(output.as_dict(response, complete=True))
    else:
        report(response, dry_run=dry_run)
