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

# Plain help, because drawing it with rich takes longer than everything else.
app = typer.Typer(
    name="toolway",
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


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": serve.demo,
    "up": serve.up,
    "add": mount.add,
    "import": mount.import_,
    "validate": manage.validate,
    "apply": manage.apply,
    "versions": versions.versions,
    "rollback": versions.rollback,
    "get": manage.get,
    "delete": manage.delete,
    "status": manage.status,
    "search": use.search,
    "call": use.call,
    "run": use.run,
    "explain": use.explain,
    "calls": calls.calls,
    "usage": calls.usage,
    "eval": evaluate,
    "connect": connect,
    "login": sign_ins.login,
    "logout": sign_ins.logout,
    "refresh": definitions.refresh,
    "changes": definitions.changes,
    "accept": definitions.accept,
    "export": backup.export,
    "restore": backup.restore,
    "keygen": keys.keygen,
    "suspend": keys.suspend,
    "resume": keys.resume,
    "admin-token": keys.admin_token,
    "rotate-keys": keys.rotate_keys,
    "schema": manage.schema,
    "control": serve.control,
    "worker": serve.worker,
    "retrieval": serve.retrieval,
}
for name, function in COMMANDS.items():
    app.command(name, cls=mount.AddCommand if name == "add" else None)(grouped(function))
app.add_typer(rules.app, name="rules")
app.add_typer(approvals.approvals, name="approvals")
app.add_typer(sign_ins.sign_ins, name="sign-ins")
app.add_typer(worker_tokens.worker_tokens, name="worker-tokens")
app.add_typer(keys.credentials, name="credentials")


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
