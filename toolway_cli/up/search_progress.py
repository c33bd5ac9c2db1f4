"""Shows how search gets to its best under `toolway up`: the download, then the embedding."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

from toolway.v1.status_pb2 import IndexReport
from toolway_cli.admin import AdminClient
from toolway_cli.exits import Failure
from toolway_cli.output import note

POLL_SECONDS = 0.5
# A warm start loads its model sooner, and so says nothing.
QUIET_POLLS = 6
# While search stays as it is, as it does offline.
STALLED_POLL_SECONDS = 5


async def follow_indexing(admin: AdminClient) -> None:
    told, unmoved, last = "", 0, None
    with _bar() as draw:
        while True:
            await asyncio.sleep(STALLED_POLL_SECONDS if unmoved > 10 * QUIET_POLLS else POLL_SECONDS)
            try:
                members = (await admin.status()).members
            except Failure:
                continue
            index = next((each.report.index for each in members if each.member.role == "retrieval"), None)
            if index is None:
                continue
            if not index.degraded:
                break
            unmoved, last = unmoved + 1 if index == last else 0, index
            stage = _stage(index)
            news = f"{stage[0]}. Search goes by words meanwhile." if stage else f"Search: {index.degraded}"
            if news != told and (stage or unmoved >= QUIET_POLLS):
                note(told := news)
            draw(stage)
    if told:
        note("Search now goes by meaning as well as by words.")


Stage = tuple[str, int, int] | None


def _stage(index: IndexReport) -> Stage:
    if index.download_bytes:
        return "Downloading the search model", index.downloaded_bytes, index.download_bytes
    return ("Embedding the tools", index.embedded, index.tools) if 0 < index.embedded < index.tools else None


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Stage], None]]:
    if not sys.stderr.isatty():
        yield lambda stage: None
        return
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
    task = progress.add_task("")

    def draw(stage: Stage) -> None:
        if stage:
            progress.update(task, description=stage[0], completed=stage[1], total=stage[2])
            progress.start()
            progress.refresh()
        else:
            progress.live.stop()

    try:
        yield draw
    finally:
        progress.live.stop()
