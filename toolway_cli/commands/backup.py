"""The commands that copy a store out and in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from toolway.errors import UserError
from toolway_cli.flags import Target, flag

CHUNK_BYTES = 1024 * 1024

File = Annotated[Path, typer.Argument(help="The backup file; - is standard output or input.", metavar="FILE")]


def export(file: File, *, target: Target) -> None:
    """Write a backup of the whole store. Its secrets stay encrypted."""
    import sys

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
        sys.stdout.buffer.write(backup)
        return
    try:
        locate.write_private(file, backup)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from None
    output.say(f"Wrote {file} ({len(backup):,} bytes).")
    output.say(
        "To restore it you also need the secret key: TOOLWAY_SECRET_KEY, or `secret-key` in the data folder."
    )


def restore(
    file: File,
    *,
    replace: Annotated[
        bool, flag("Overwrite a store that already holds resources.", None, "--replace")
    ] = False,
    target: Target,
) -> None:
    """Load a backup, into SQLite or etcd."""
    import sys

    from toolway.v1.admin_pb2 import RestoreRequest
    from toolway_cli import admin, output

    try:
        backup = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None

    def chunks() -> Iterator[RestoreRequest]:
        for start in range(0, len(backup), CHUNK_BYTES):
            yield RestoreRequest(data=backup[start : start + CHUNK_BYTES], replace=replace)

    with output.working("Restoring"):
        done = admin.run(target, lambda api: api.call("Restore", chunks()))
    output.say(f"Restored {output.count(done.resources, 'resource')}.")
