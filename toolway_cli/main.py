"""The `toolway` command."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway.version import VERSION
from toolway_cli.client.connect import connect
from toolway_cli.commands import (
    approvals,
    backup,
    calls,
    definitions,
    keys,
    manage,
    mount,
    serve,
    sign_ins,
    use,
    versions,
    worker_tokens,
)
from toolway_cli.evaluate import evaluate, rules
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import grouped
from toolway_cli.help import Command, Root

# Plain help, because drawing it with rich takes longer than everything else.
app = typer.Typer(
    name="toolway",
    cls=Root,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"toolway {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_version, is_eager=True)
    ] = False,
) -> None:
    """One MCP endpoint through which an agent reaches thousands of tools.

    Start with `toolway demo`. Every flag has a variable: --data-dir is TOOLWAY_DATA_DIR.
    """


COMMANDS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "Run a gateway": {
        "demo": serve.demo,
        "up": serve.up,
        "control": serve.control,
        "worker": serve.worker,
        "retrieval": serve.retrieval,
    },
    "Use tools": {
        "search": use.search,
        "call": use.call,
        "run": use.run,
        "explain": use.explain,
        "connect": connect,
    },
    "Change the config": {
        "add": mount.add,
        "import": mount.import_,
        "validate": manage.validate,
        "apply": manage.apply,
        "get": manage.get,
        "delete": manage.delete,
        "versions": versions.versions,
        "rollback": versions.rollback,
        "schema": manage.schema,
    },
    "Keep tools and search current": {
        "refresh": definitions.refresh,
        "changes": definitions.changes,
        "accept": definitions.accept,
        "eval": evaluate,
        "rules": rules.app,
    },
    "See what happens": {
        "status": manage.status,
        "calls": calls.calls,
        "usage": calls.usage,
    },
    "People and keys": {
        "login": sign_ins.login,
        "logout": sign_ins.logout,
        "approvals": approvals.approvals,
        "sign-ins": sign_ins.sign_ins,
        "credentials": keys.credentials,
        "keygen": keys.keygen,
        "suspend": keys.suspend,
        "resume": keys.resume,
        "admin-token": keys.admin_token,
        "worker-tokens": worker_tokens.worker_tokens,
    },
    "Look after the store": {
        "export": backup.export,
        "restore": backup.restore,
        "rotate-keys": keys.rotate_keys,
    },
}
for title, members in COMMANDS.items():
    for name, member in members.items():
        if isinstance(member, typer.Typer):
            app.add_typer(member, name=name, rich_help_panel=title)
        else:
            kind = mount.AddCommand if name == "add" else Command
            app.command(name, cls=kind, rich_help_panel=title)(grouped(member))


def command() -> Any:
    root: Any = typer.main.get_command(app)
    _give_variables(root)
    return root


def _give_variables(group: Any) -> None:
    for member in getattr(group, "commands", {}).values():
        for parameter in member.params:
            for spelling in parameter.opts:
                if spelling.startswith("--") and not parameter.envvar:
                    parameter.envvar = "TOOLWAY_" + spelling[2:].upper().replace("-", "_")
                    parameter.show_envvar = False
        _give_variables(member)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command()(prog_name="toolway")
    except* UserError as errors:
        from toolway.errors import first_error
        from toolway_cli.output import note

        error = first_error(errors)
        note(f"Error: {error}")
        sys.exit(error.code if isinstance(error, Failure) else Exit.FAILED)
