"""The commands for keys, and for users' own backend credentials."""

from typing import Annotated

import typer

from toolway.errors import UserError
from toolway_cli.flags import Json, LocalDataDir, Target, flag, grouped

credentials = typer.Typer(
    help="Manage users' own backend credentials.", no_args_is_help=True, rich_markup_mode=None
)

IdentityName = Annotated[str, typer.Argument(help="The identity.", metavar="NAME")]
BackendFilter = Annotated[str, flag("Only at this backend.", "NAME")]
SubjectFilter = Annotated[str, flag("Only of this user: identity:NAME or jwt:ISSUER/SUB.", "SUBJECT")]


def keygen() -> None:
    """Print a new random API key, token or secret key."""
    from toolway.secrets.cluster_tokens import new_key

    print(new_key())


def suspend(name: IdentityName, *, target: Target) -> None:
    """Stop an identity's keys from working, until `resume` or `suspended: false` in a config file."""
    _set_suspended(name, True, target)


def resume(name: IdentityName, *, target: Target) -> None:
    """Let a suspended identity's keys work again."""
    _set_suspended(name, False, target)


def _set_suspended(name: str, suspended: bool, target: Target) -> None:
    from toolway.v1.admin_pb2 import GetRequest, WriteIdentityRequest
    from toolway_cli import admin, output

    async def work(api: admin.AdminClient) -> None:
        identity = await api.call("GetIdentity", GetRequest(name=name.removeprefix("identity:")))
        identity.suspended = suspended
        await api.call("UpdateIdentity", WriteIdentityRequest(identity=identity))
        output.say(f"{'Suspended' if suspended else 'Resumed'} identities/{identity.name}")

    admin.run(target, work)


def admin_token(*, data_dir: LocalDataDir = None) -> None:
    """Print the admin token of the local gateway, for the console or for grpcurl."""
    from toolway.secrets.cluster_tokens import load_tokens, values
    from toolway_cli import locate
    from toolway_cli.exits import Exit, Failure

    folder = locate.find_data_dir(data_dir)
    if not (tokens := values(load_tokens(folder, generate=False).admin)):
        raise Failure(
            f"TOOLWAY_ADMIN_TOKEN is not set, and {folder.absolute()} has no admin token.", Exit.DENIED
        )
    print(tokens[0])


def rotate_keys(*, target: Target) -> None:
    """Replace the keys that seal secrets and session ids."""
    from toolway.v1.admin_pb2 import RotateKeysRequest
    from toolway_cli import admin, output

    admin.run(target, lambda api: api.call("RotateKeys", RotateKeysRequest()))
    output.say("Rotated the keys. Open sessions carry on.")


@credentials.command("list")
@grouped
def list_credentials(
    *, backend: BackendFilter = "", subject: SubjectFilter = "", as_json: Json = False, target: Target
) -> None:
    """List who has a credential at which backend."""
    from datetime import UTC, datetime

    from toolway.v1.credentials_pb2 import ListUserCredentialsRequest
    from toolway_cli import admin, output

    request = ListUserCredentialsRequest(backend=backend, subject=subject)
    found = admin.run(target, lambda api: api.pages("ListUserCredentials", request, "credentials"))
    if as_json:
        output.say_json([output.as_dict(each) for each in found])
        return
    rows = [
        (
            each.name.backend,
            each.name.subject,
            f"{datetime.fromtimestamp(each.update_time, UTC):%Y-%m-%dT%H:%M:%SZ}",
            "unconfirmed" if each.name.pending else "orphaned" if each.orphan_time else "ok",
        )
        for each in found
    ]
    output.table(("backend", "subject", "updated", "state"), rows)


@credentials.command("set")
@grouped
def set_secret(
    backend: Annotated[
        str, typer.Argument(help="A backend with a user_secret credential.", metavar="BACKEND")
    ],
    subject: Annotated[str, typer.Argument(help="identity:NAME or jwt:ISSUER/SUB.", metavar="SUBJECT")],
    *,
    target: Target,
) -> None:
    """Store a user's secret, read from standard input so that no shell history keeps it."""
    import getpass
    import sys

    from toolway import documents
    from toolway.v1.common_pb2 import Secret
    from toolway.v1.credentials_pb2 import SetUserSecretRequest
    from toolway_cli import admin, output

    if sys.stdin.isatty():
        text = getpass.getpass("Secret: ")
    else:
        text = documents.decode(sys.stdin.buffer.read(), "standard input")
    if not (secret := text.strip()):
        raise UserError("Standard input held no secret.")
    request = SetUserSecretRequest(backend=backend, subject=subject, secret=Secret(value=secret))
    admin.run(target, lambda api: api.call("SetUserSecret", request))
    output.say(f"Stored the secret of {subject} for {backend}.")


@credentials.command()
@grouped
def revoke(*, backend: BackendFilter = "", subject: SubjectFilter = "", target: Target) -> None:
    """Delete the credentials of a backend, of a user, or of one user at one backend."""
    from toolway.v1.credentials_pb2 import UserCredentialName
    from toolway_cli import admin, output

    if not backend and not subject:
        raise UserError("Give --backend, --subject or both.")
    request = UserCredentialName(backend=backend, subject=subject)
    done = admin.run(target, lambda api: api.call("RevokeUserCredentials", request))
    output.say(f"Revoked {output.count(done.revoked, 'credential')}.")
