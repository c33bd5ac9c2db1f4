"""The commands that make, list and revoke the tokens of edge workers."""

from typing import Annotated

import typer

from toolway_cli.flags import Json, Target, flag, grouped, pairs, split

worker_tokens = typer.Typer(
    help="Make, list and revoke the tokens of edge workers.", no_args_is_help=True, rich_markup_mode=None
)
Name = Annotated[str, typer.Argument(metavar="NAME", help="The token's name, such as that of its site.")]


@worker_tokens.command()
@grouped
def create(
    name: Name,
    *,
    label: Annotated[list[str] | None, flag("A label that its workers have.", "KEY=VALUE")] = None,
    target: Target,
) -> None:
    """Print a new token, to use as a worker's TOOLWAY_CLUSTER_TOKEN.

    Its workers get only the backends that select these labels. The token is not shown again.
    """
    from toolway.v1.worker_tokens_pb2 import WorkerToken
    from toolway_cli import admin, output

    request = WorkerToken(name=name, labels=pairs("--label", split(label or ())))
    output.say(admin.run(target, lambda api: api.call("CreateWorkerToken", request)).token)


@worker_tokens.command("list")
@grouped
def list_tokens(*, as_json: Json = False, target: Target) -> None:
    """List the tokens, with their labels and how many workers are connected under each."""
    from toolway.v1.worker_tokens_pb2 import ListWorkerTokensRequest
    from toolway_cli import admin, output

    request = ListWorkerTokensRequest()
    found = admin.run(target, lambda api: api.pages("ListWorkerTokens", request, "worker_tokens"))
    if as_json:
        output.say_json([output.as_dict(each) for each in found])
        return
    rows = [
        (
            each.name,
            ",".join(map("=".join, sorted(each.labels.items()))),
            each.workers,
            each.create_time.ToJsonString(),
        )
        for each in found
    ]
    output.table(("name", "labels", "workers", "created"), rows)


@worker_tokens.command()
@grouped
def revoke(name: Name, *, target: Target) -> None:
    """Revoke a token. Its workers are cut off at once."""
    from toolway.v1.worker_tokens_pb2 import RevokeWorkerTokenRequest
    from toolway_cli import admin, output

    admin.run(target, lambda api: api.call("RevokeWorkerToken", RevokeWorkerTokenRequest(name=name)))
    output.say(f"Revoked {name}. If its machine was lost, also replace the secrets of its backends.")
