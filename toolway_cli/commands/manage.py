"""The commands that change and show what the gateway holds."""

from pathlib import Path
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.exits import Exit
from toolway_cli.flags import DryRun, Json, TakeOver, Target, flag

# Spelled out, so that help and completion need not load the protos.
KINDS = (
    "backends",
    "identities",
    "policies",
    "issuers",
    "admins",
    "toolsets",
    "limits",
    "approvals",
    "guards",
    "rewrite-rules",
    "prerequisites",
)


ConfigPath = Annotated[Path, typer.Argument(help="A config file, or a folder of them.", metavar="PATH")]


def _kind(*kinds: str) -> Any:
    return typer.Argument(
        help=f"One of {', '.join(kinds)}.", metavar="KIND", autocompletion=lambda: list(kinds)
    )


def apply(
    file: ConfigPath,
    *,
    dry_run: DryRun = False,
    prune: Annotated[bool, flag("Delete what this file made and no longer holds.", None, "--prune")] = False,
    keep: Annotated[bool, flag("Keep what this file made and no longer holds.", None, "--keep")] = False,
    take_over: TakeOver = False,
    source: Annotated[
        str | None, flag("Names the file in the store. [default: its full path]", "NAME")
    ] = None,
    wait: Annotated[bool, flag("Return only when every member serves the result.", None, "--wait")] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Make the gateway hold a config file or folder, all or nothing. A dry run needs no secrets."""
    from toolway_cli import admin, output
    from toolway_cli.config.folder import config_at
    from toolway_cli.views.applying import apply_file, report, served

    if prune and keep:
        raise UserError("Give --prune or --keep, not both.")
    config = config_at(file, stand_ins=dry_run)

    async def work(api: admin.AdminClient) -> Any:
        response = await apply_file(
            api, config, resources, source, validate_only=dry_run, prune=prune, keep=keep, take_over=take_over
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
    if dry_run:
        _note_missing_secrets(resources, "taken to be unchanged")


def validate(file: ConfigPath) -> None:
    """Check a config file or folder. It needs no gateway, no network and no secrets."""
    from toolway_cli import output
    from toolway_cli.config import offline
    from toolway_cli.config.folder import config_at

    config = config_at(file, stand_ins=True)
    with output.working(f"Checking {file}"):
        resources = config.load()
        try:
            warnings = offline.validate(resources)
        except UserError as error:
            raise UserError(config.locate(str(error))) from None
    for warning in warnings:
        output.note(f"Warning: {warning}")
    total = sum(len(listed) for _, listed in resources.ListFields())
    output.say(f"{file} is valid, and holds {output.count(total, 'resource')}.")
    _note_missing_secrets(resources, "not checked")


def _note_missing_secrets(resources: Any, consequence: str) -> None:
    from controlplane.state.secret_fields import stand_ins
    from toolway_cli import output
    from toolway_cli.views.applying import some

    held = ((kind.name, each) for kind, listed in resources.ListFields() for each in listed)
    if lacking := [f"{kind}/{each.name}" for kind, each in held if stand_ins(each)]:
        output.note(f"Secrets of {some(lacking)} are not at hand, and were {consequence}.")


def get(
    kind: Annotated[str, _kind("tools", *KINDS)],
    name: Annotated[str | None, typer.Argument(help="Show this one whole.", metavar="NAME")] = None,
    *,
    backend: Annotated[str, flag("Only this backend's tools.", "NAME")] = "",
    match: Annotated[str, flag("Only tools with these words, or a name pattern with *.", "TEXT")] = "",
    subject: Annotated[str, flag("The tools that this subject sees, personal ones too.", "SUBJECT")] = "",
    as_json: Json = False,
    target: Target,
) -> None:
    """List resources or tools, or show one. Secrets are never shown."""
    import json

    from toolway.v1.admin_pb2 import GetRequest, GetToolRequest, ListToolsRequest
    from toolway_cli import admin, output
    from toolway_cli.views import listing

    kind = listing.kind_of(kind, "tools")
    if name:
        method = "GetTool" if kind == "tools" else f"Get{admin.type_name(kind)}"
        asked = GetToolRequest(name=name, subject=subject) if kind == "tools" else GetRequest(name=name)
        found = admin.run(target, lambda api: api.call(method, asked))
        if kind == "tools":
            output.say_json(json.loads(found.definition))
        elif as_json:
            output.say_json(output.as_dict(found))
        else:
            listing.show_one(kind, found)
        return
    request = ListToolsRequest(backend=backend, filter=match, subject=subject)
    every = admin.run(
        target, lambda api: api.pages("ListTools", request, kind) if kind == "tools" else api.list(kind)
    )
    if as_json:
        output.say_json([output.as_dict(each) for each in every])
    elif not every:
        output.note(f"There are no {kind.replace('_', ' ')}.")
    elif kind == "tools":
        output.table(("tool", "description"), [(tool.name, tool.description) for tool in every])
    else:
        state = admin.run(target, admin.AdminClient.status) if kind == "backends" else None
        listing.show_table(kind, every, state)


def delete(
    kind: Annotated[str, _kind(*KINDS)],
    names: Annotated[list[str], typer.Argument(help="Which ones.", metavar="NAME")],
    *,
    dry_run: DryRun = False,
    target: Target,
) -> None:
    """Delete resources. If one of the names is unknown, none is deleted."""
    from toolway.v1.admin_pb2 import DeleteRequest, GetRequest
    from toolway_cli import admin, output
    from toolway_cli.views import listing

    kind = listing.kind_of(kind)
    single = admin.type_name(kind)

    async def work(api: admin.AdminClient) -> None:
        for found in [await api.call(f"Get{single}", GetRequest(name=name)) for name in dict.fromkeys(names)]:
            await api.call(
                f"Delete{single}", DeleteRequest(name=found.name, etag=found.etag, validate_only=dry_run)
            )
            output.say(f"{'Would delete' if dry_run else 'Deleted'} {kind}/{found.name}")
            if Path(found.metadata.source).is_absolute():
                output.note(f"It comes back if {found.metadata.source} still holds it when next applied.")

    admin.run(target, work)


def status(*, as_json: Json = False, target: Target) -> None:
    """Show backends, members and problems. Exits with 6 if there is a problem."""
    from toolway.v1.admin_pb2 import GetStatusRequest
    from toolway_cli import admin, output
    from toolway_cli.views.status import show

    overview = admin.run(target, lambda api: api.call("GetOverview", GetStatusRequest()))
    if as_json:
        found = [output.as_dict(problem, complete=True) for problem in overview.problems]
        output.say_json(output.as_dict(overview.status, complete=True) | {"problems": found})
    else:
        show(overview)
    if any(problem.serious for problem in overview.problems):
        raise typer.Exit(Exit.UNHEALTHY)


def schema() -> None:
    """Print the JSON Schema of the config file, for editors."""
    from toolway.config_keys.schema import json_schema
    from toolway_cli import output

    output.say_json(json_schema())
