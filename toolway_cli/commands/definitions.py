"""The commands that follow a backend's own changes to its tools."""

from typing import Annotated, Any

import typer

from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import Json, Target

Backend = Annotated[str, typer.Argument(help="The backend's name.", metavar="BACKEND")]


def refresh(backend: Backend, *, as_json: Json = False, target: Target) -> None:
    """Read a backend's document URL or tool list again."""
    from toolway.v1.admin_pb2 import GetRequest
    from toolway_cli import admin, output

    with output.working(f"Refreshing {backend}"):
        status = admin.run(target, lambda api: api.call("RefreshBackend", GetRequest(name=backend)))
    _show(status, as_json)


def changes(backend: Backend, *, as_json: Json = False, target: Target) -> None:
    """Show how a backend has changed its definitions, newest first."""
    from toolway.v1.admin_pb2 import GetRequest
    from toolway_cli import admin, output

    found = admin.run(target, lambda api: api.call("ListChanges", GetRequest(name=backend))).changes
    if as_json:
        output.say_json([output.as_dict(change, complete=True) for change in found])
        return
    for change in found:
        output.say(f"Change {change.id} at {change.time.ToJsonString()[:19]}Z")
        for definition in change.definitions:
            output.say(f"\n{definition.kind} {definition.name}\n{definition.diff.rstrip()}")
        if change.pending:
            state = "was rejected" if change.rejected else "waits for review"
            output.say(f"\nIt {state}. To serve it: toolway accept {backend} {change.id}")
        output.say()
    if not found:
        output.note(f"{backend} has not changed its definitions.")


def accept(
    backend: Backend,
    change: Annotated[
        str,
        typer.Argument(help="The change that you read. Fails if another waits.", metavar="ID"),
    ],
    *,
    as_json: Json = False,
    target: Target,
) -> None:
    """Serve the changed definitions that wait for review."""
    from toolway.v1.admin_pb2 import AcceptChangeRequest
    from toolway_cli import admin

    request = AcceptChangeRequest(name=backend, id=change)
    _show(admin.run(target, lambda api: api.call("AcceptChange", request)), as_json)


def _show(status: Any, as_json: bool) -> None:
    from toolway_cli import output

    if as_json:
        output.say_json(output.as_dict(status, complete=True))
    else:
        output.say(f"{status.name} serves {output.count(status.tools, 'tool')}.")
        if status.pending_change:
            output.say(f"A change waits for review: toolway changes {status.name}")
    if status.error:
        raise Failure(status.error, Exit.UNHEALTHY)
