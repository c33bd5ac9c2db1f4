"""The commands that sign in, and those that list and end users' sign-ins."""

from pathlib import Path
from typing import Annotated

import typer

from toolway.errors import UserError
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import Json, LocalDataDir, Target, flag, grouped, pem

sign_ins = typer.Typer(help="List and end users' sign-ins.", no_args_is_help=True, rich_markup_mode=None)


def login(
    url: Annotated[
        str | None, typer.Argument(metavar="URL", help="The gateway's public URL. [default: the local one]")
    ] = None,
    *,
    control: Annotated[str | None, flag("Its control planes, for later commands.", "HOST:PORT,...")] = None,
    ca: Annotated[Path | None, pem("Trust this authority for HTTPS.")] = None,
    data_dir: LocalDataDir = None,
) -> None:
    """Sign in through the browser, so that admin commands act under your own name and roles."""
    import asyncio

    from toolway.identity.sign_ins import CLI_CLIENT
    from toolway.oauth.http import Unreachable
    from toolway_cli import locate, output
    from toolway_cli.client import sign_in

    local = locate.running(locate.find_data_dir(data_dir))
    if local and sign_in.gateway_of(url or local.url) == sign_in.gateway_of(local.url):
        url, control = local.url, control or local.control
    if not (url and control):
        raise UserError("Name the gateway and its control plane: toolway login URL --control HOST:PORT")
    given, authority, file = sign_in.gateway_of(url), sign_in.read_ca(ca), sign_in.admin_file()

    async def run() -> None:
        try:
            gateway = await sign_in.offered_at(given, authority)
        except Unreachable as error:
            raise Failure(f"No gateway answers: {error}.", Exit.UNREACHABLE) from None
        if not gateway:
            raise Failure(f"{given} signs nobody in: none of its issuers has a `login`.", Exit.FAILED)
        async with file.locked():
            await file.sign_in(gateway, authority, CLI_CLIENT, control)

    asyncio.run(run())
    output.say(f"Signed in. Admin commands for {control} now act as you, until `toolway logout`.")


def logout() -> None:
    """End the sign-ins of `toolway login` and `toolway connect` on this machine."""
    import asyncio

    from toolway_cli import output
    from toolway_cli.client import sign_in

    async def run() -> set[str]:
        gateways = set()
        for file in sign_in.all_files():
            async with file.locked():
                if saved := await file.sign_out():
                    gateways.add(saved.gateway)
        return gateways

    left = asyncio.run(run())
    output.say(f"Signed out of {', '.join(sorted(left))}." if left else "Nobody is signed in.")


@sign_ins.command("list")
@grouped
def list_sign_ins(
    *,
    subject: Annotated[str, flag("Only of this user: jwt:ISSUER/SUB, or an email address.", "SUBJECT")] = "",
    as_json: Json = False,
    target: Target,
) -> None:
    """List who is signed in with which client."""
    from datetime import UTC, datetime

    from toolway.v1.sign_in_pb2 import ListSignInsRequest
    from toolway_cli import admin, output

    request = ListSignInsRequest(subject=subject)
    found = admin.run(target, lambda api: api.pages("ListSignIns", request, "sign_ins"))
    if as_json:
        output.say_json([output.as_dict(each) for each in found])
        return
    rows = [
        (
            each.id,
            each.subject,
            each.user or "-",
            each.purpose,
            f"{datetime.fromtimestamp(each.refresh_time, UTC):%Y-%m-%dT%H:%M:%SZ}",
            each.client_name or "-",
        )
        for each in found
    ]
    output.table(("id", "subject", "user", "purpose", "refreshed", "client"), rows)


@sign_ins.command()
@grouped
def end(
    name: Annotated[
        str, typer.Argument(metavar="ID|SUBJECT", help="A sign-in's id, jwt:ISSUER/SUB or an email address.")
    ],
    *,
    target: Target,
) -> None:
    """End one sign-in, or all of a user's. Their tokens stop working at once."""
    from toolway.v1.sign_in_pb2 import EndSignInsRequest
    from toolway_cli import admin, output

    done = admin.run(target, lambda api: api.call("EndSignIns", EndSignInsRequest(name=name)))
    output.say(f"Ended {output.count(done.ended, 'sign-in')}.")
