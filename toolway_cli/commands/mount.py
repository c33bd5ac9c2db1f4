"""The commands that mount backends without a config file being written by hand."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from toolway.errors import UserError
from toolway_cli.flags import DryRun, Json, Target, flag, pairs, split
from toolway_cli.help import Command

ToFile = Annotated[Path | None, flag("Write to this config file, not to a running gateway.", "FILE")]
Replace = Annotated[bool, flag("Overwrite a running gateway's backend of that name.", None, "--replace")]


class AddCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Every word after a program's name belongs to the program, flags too."""
        with_value = {
            name for each in self.params if not getattr(each, "is_flag", True) for name in each.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] != "--":
            at += 2 if args[at] in with_value else 1
        if at < len(args) and args[at] != "--" and " " not in args[at]:
            from toolway_cli.mounting.detect import is_location

            if not is_location(args[at]):
                args = [*args[:at], "--", *args[at:]]
        return super().parse_args(ctx, args)


def add(
    what: Annotated[
        list[str],
        typer.Argument(help="A URL, an OpenAPI document, or a command with its arguments.", metavar="WHAT"),
    ],
    *,
    name: Annotated[
        str | None, flag("The backend's name. [default: made from WHAT]", "NAME", "--name")
    ] = None,
    kind: Annotated[Literal["openapi", "mcp", "command"] | None, flag("Skip the detection.")] = None,
    server: Annotated[list[str] | None, flag("A replica, in place of the document's servers.", "URL")] = None,
    bearer_env: Annotated[str | None, flag("The variable that holds its bearer token.", "NAME")] = None,
    api_key_env: Annotated[str | None, flag("The variable that holds its API key.", "NAME")] = None,
    header: Annotated[list[str] | None, flag("A header for every request.", "NAME=VALUE")] = None,
    env: Annotated[
        list[str] | None, flag("For a command; NAME alone passes yours on.", "NAME[=VALUE]")
    ] = None,
    to: ToFile = None,
    replace: Replace = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Mount a URL, an OpenAPI document or a command.

    It goes into the running gateway or, if none runs, into toolway.yaml. Put flags before a command.
    """
    from toolway_cli.mounting import detect, names
    from toolway_cli.mounting.mount import MountOptions
    from toolway_cli.mounting.sign_in import with_sign_in

    if name is not None and name != names.valid(name):
        raise UserError(f"A name has lower-case letters, digits and hyphens, such as {names.valid(name)!r}.")
    if bearer_env and api_key_env:
        raise UserError("Give --bearer-env or --api-key-env, not both.")
    for variable in filter(None, (bearer_env, api_key_env)):
        if not os.environ.get(variable):
            raise UserError("--bearer-env and --api-key-env take the name of a variable that is set.")
    headers = pairs(
        "--header",
        [each.replace(": ", "=", 1) if "=" not in each.partition(": ")[0] else each for each in header or ()],
    )
    entry = detect.detect(what, kind, detect.keys_of(bearer_env, api_key_env, headers))
    credential = (
        {"bearer": {"env": bearer_env}} if bearer_env else api_key_env and {"api_key": {"env": api_key_env}}
    )
    if api_key_env and "header" in entry.get("openapi_credential", {}) and not headers:
        # The service has shown how it takes the key. Its document would not tell of a prefix such as `Token`.
        credential = {"header": dict(entry["openapi_credential"]["header"])}
    given = {
        "name": name,
        "urls": server and ([] if "openapi" in entry else entry.get("urls", [])) + list(split(server)),
        "credential": credential,
        "headers": headers,
        "env": {
            key: value if equals else {"env": key}
            for key, equals, value in (each.partition("=") for each in env or ())
        },
    }
    backends = [entry | {key: value for key, value in given.items() if value}]
    MountOptions(target, to, dry_run, replace, skip_taken=False, as_json=as_json).run(
        backends if kind else with_sign_in(backends)
    )


def import_(
    file: Annotated[Path, typer.Argument(help="Such as mcp.json; - is standard input.", metavar="FILE")],
    *,
    only: Annotated[list[str] | None, flag("Import just these servers.", "NAME,...")] = None,
    to: ToFile = None,
    replace: Replace = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Mount the servers in a Claude, Cursor, VS Code, Codex or Gemini CLI file.

    They go into the running gateway or, if none runs, into toolway.yaml.
    """
    import sys

    from toolway.errors import nearest
    from toolway_cli import output
    from toolway_cli.mounting import names
    from toolway_cli.mounting.client_files import ClientFile
    from toolway_cli.mounting.mount import MountOptions
    from toolway_cli.mounting.sign_in import with_sign_in

    try:
        client_file = ClientFile(file, sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    backends = {backend["name"]: backend for backend in client_file.backends()}
    chosen = list(dict.fromkeys(map(names.valid, split(only or ())))) or list(backends)
    for name in chosen:
        if name not in backends:
            raise UserError(f"{file} has no server {name!r}.{nearest(name, backends, or_all=True)}")
    for line in dict.fromkeys(client_file.notes):
        output.note(line)
    MountOptions(target, to, dry_run, replace, skip_taken=True, as_json=as_json).run(
        with_sign_in([backends[name] for name in chosen])
    )
