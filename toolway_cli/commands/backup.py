"""The commands that copy a store out and in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.flags import DryRun, Target, flag

CHUNK_BYTES = 1024 * 1024

File = Annotated[Path, typer.Argument(help="The backup file; - is standard output or input.", metavar="FILE")]


def export(file: File, *, target: Target) -> None:
    """Write a backup of the whole store. Its secrets stay encrypted."""
    import sys

    from toolway.secrets.secret_files import secret_file
    from toolway.v1.admin_pb2 import ExportRequest
    from toolway_cli import admin, locate, output

    async def work(api: admin.AdminClient) -> bytes:
        with api.failures():
            return b"".join(
                [chunk.data async for chunk in api.stub.Export(ExportRequest(), metadata=api.metadata)]
            )

    with output.working("Exporting"):
        backup = admin.run(target, work)
    if str(file) == "-":
        try:
            with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
                stream.write(backup)
        except OSError as error:
            raise UserError(f"Cannot write the backup to standard output: {error.strerror}.") from None
        return
    locate.write_private(file, backup)
    output.say(f"Wrote {file} ({len(backup):,} bytes).")
    key = secret_file(locate.find_data_dir(target.data_dir), "secret-key")
    place = key if key.exists() and not target.control else "the control plane's file `secret-key`"
    output.say(f"To restore it you also need the secret key: TOOLWAY_SECRET_KEY, or {place}.")


def restore(
    file: File,
    *,
    replace: Annotated[
        bool, flag("Overwrite a store that already holds resources.", None, "--replace")
    ] = False,
    dry_run: DryRun = False,
    yes: Annotated[
        bool, flag("Bring back revoked keys and credentials without asking.", None, "--yes")
    ] = False,
    target: Target,
) -> None:
    """Load a backup, into SQLite or etcd."""
    import sys

    from toolway.v1.admin_pb2 import RestoreRequest
    from toolway_cli import admin, output
    from toolway_cli.views.applying import report_restore, some

    try:
        backup = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None

    def send(**flags: bool) -> Any:
        def chunks() -> Iterator[RestoreRequest]:
            for start in range(0, len(backup), CHUNK_BYTES):
                yield RestoreRequest(data=backup[start : start + CHUNK_BYTES], replace=replace, **flags)

        with output.working("Restoring"):
            return admin.run(target, lambda api: api.call("Restore", chunks()))

    plan = send(validate_only=True)
    if dry_run:
        report_restore(plan, needs_replace=plan.overwrites and not replace)
        return
    if plan.overwrites and not replace:
        raise UserError("The store is not empty. To overwrite what it holds, give --replace.")
    if plan.revived and not yes:
        question = f"The backup brings back what this store has revoked: {some(plan.revived)}."
        if str(file) == "-" or not sys.stdin.isatty():
            raise UserError(f"{question} Nothing was changed. --dry-run lists it all, and --yes goes ahead.")
        if not typer.confirm(output.plain(f"{question} Go ahead?"), err=True):
            raise UserError("Nothing was changed.")
    done = send(revive=bool(yes or plan.revived))
    output.say(f"Restored {output.count(done.resources, 'resource')}.")
