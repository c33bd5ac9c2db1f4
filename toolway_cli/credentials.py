"""`toolway credentials`: the accounts that users have connected to backends."""

import getpass
import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from toolway_cli.flags import Target, grouped
from toolway_cli.output import as_dict, count, say, say_json, table

app = typer.Typer(help="List, set and revoke users' own backend credentials.", no_args_is_help=True)

Backend = Annotated[str, typer.Option(help="Only this backend's.")]
Subject = Annotated[str, typer.Option(help="Only this caller's: an identity's name, or jwt:ISSUER/SUB.")]


def _day(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}" if seconds else ""


def list_(
    backend: Backend = "",
    subject: Subject = "",
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    target: Target,
) -> None:
    """Show who has connected which backend. Secrets are never shown."""
    from toolway.v1.credentials_pb2 import ListUserCredentialsRequest
    from toolway_cli import admin

    request = ListUserCredentialsRequest(backend=backend, subject=subject)
    found = admin.run(target, lambda api: api.pages("ListUserCredentials", request, "credentials"))
    if json:
        say_json([as_dict(one) for one in found])
    else:
        rows = ((c.name.backend, c.name.subject, _day(c.update_time), _day(c.orphan_time)) for c in found)
        table(("backend", "subject", "updated (UTC)", "unused since"), rows)


def set_(
    backend: Annotated[str, typer.Argument(help="A backend with a `user_secret` credential.")],
    subject: Annotated[str, typer.Argument(help="An identity's name, or jwt:ISSUER/SUB.")],
    *,
    target: Target,
) -> None:
    """Store a user's secret for a backend, read from standard input."""
    from toolway.v1.common_pb2 import Secret
    from toolway.v1.credentials_pb2 import SetUserSecretRequest
    from toolway_cli import admin

    secret = getpass.getpass("Secret: ") if sys.stdin.isatty() else sys.stdin.read()
    request = SetUserSecretRequest(backend=backend, subject=subject, secret=Secret(value=secret))
    admin.run(target, lambda api: api.call("SetUserSecret", request))
    say(f"Stored the secret of {subject} for {backend}.")


def revoke(backend: Backend = "", subject: Subject = "", *, target: Target) -> None:
    """Delete the credentials of a backend, of a caller, or of one caller at one backend."""
    from toolway.v1.credentials_pb2 import UserCredentialName
    from toolway_cli import admin

    name = UserCredentialName(backend=backend, subject=subject)
    reply = admin.run(target, lambda api: api.call("RevokeUserCredentials", name))
    say(f"Revoked {count(reply.revoked, 'credential')}.")


for _name, _command in {"list": list_, "set": set_, "revoke": revoke}.items():
    app.command(_name)(grouped(_command))
