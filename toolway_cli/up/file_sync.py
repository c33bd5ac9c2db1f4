"""Keeps the store of `toolway up` in step with its config file, and reports it when the store is not.

The file is applied when it has changed and come to rest, and when the control plane asks, as after a restore.
After a failure it is tried again when the store changes and, if the cause may pass, after a growing pause.
Meanwhile a second loop reports the fault to the control plane, from which `status` and the console have it.
"""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

from toolway.backoff import Backoff
from toolway.documents import is_url
from toolway.errors import UserError
from toolway.v1.admin_pb2 import ApplyResponse
from toolway.v1.follow_pb2 import FileReport
from toolway.v1.resources_pb2 import Resources
from toolway.v1.status_pb2 import FileFault
from toolway_cli.admin import AdminClient
from toolway_cli.config.file import ConfigFile
from toolway_cli.exits import Failure
from toolway_cli.output import note
from toolway_cli.up.default_identity import DefaultIdentity
from toolway_cli.up.last_applied import LastApplied
from toolway_cli.up.watch import STILL_SECONDS, FileWatch
from toolway_cli.views.applying import apply_file, report, some

POLL_SECONDS = 0.25
REPORT_SECONDS = 0.5
# A save that is still not applied after this long is reported, as when a document's URL hangs.
SLOW_SECONDS = 5
FIXED_VARIABLES = " `toolway up` has the variables that it started with: restart it, or use {file: PATH}."
LAST_GOOD = "The last good config stays in use."


class FileSync:
    def __init__(self, path: Path | None, source: str | None, take_over: bool = False) -> None:
        """Reads the file, so that a fault in it is found before anything starts."""
        self.file = ConfigFile(path) if path else None
        self.resources = Resources()
        # Whether the first apply is over, and whether the rest of the gateway's start is.
        self.has_started = self.is_ready = False
        self._source, self._take_over = source, take_over
        self._watch = FileWatch([path] if path else [])
        self._is_empty = True
        self._fault: FileFault | None = None
        self._may_pass = self._is_due = self._was_asked = False
        self._backoff = Backoff()
        self._behind_since: float | None = None
        self._version = ""
        self._load()

    async def start(self, admin: AdminClient, default: DefaultIdentity, last: LastApplied) -> None:
        """A file that is refused ends the start, unless it only waits for `toolway apply`."""
        if self.file:
            with contextlib.suppress(OSError):
                age = max(time.time() - self.file.path.stat().st_mtime, 0)
                await asyncio.sleep(STILL_SECONDS - age)
        if self._watch.stirred():
            while not self._watch.settled():
                await asyncio.sleep(POLL_SECONDS)
            self._load()
        is_new = await default.is_due(self.resources)
        response = await self._apply(admin, last) if self.file else None
        if response and (response.warnings or response.deleted or (response.created and not self._source)):
            report(response)
        self.has_started, self._take_over = True, False
        if is_new:
            await default.make()
        await default.retire_if_superseded()

    async def mention_other_files(self, admin: AdminClient) -> None:
        """Names what `toolway apply` brought from other files, which this one never prunes."""
        others = defaultdict(list)
        with contextlib.suppress(Failure):
            for kind in ("backends", "identities", "issuers", "policies"):
                for resource in await admin.list(kind):
                    others[resource.metadata.source].append(f"{kind}/{resource.name}")
        for source, names in others.items():
            if os.path.isabs(source) and not (self.file and source == self.file.source):
                note(f"Also serving {some(names)}, from {source}. `toolway delete` removes them.")

    async def keep_applied(self, admin: AdminClient, default: DefaultIdentity, last: LastApplied) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            is_saved, is_changing = self._watch.settled(), self._watch.stirred()
            if (is_saved or is_changing) and self._behind_since is None:
                self._behind_since = time.monotonic()
            is_retry = self._is_due or (self._may_pass and not self._backoff.remaining())
            if self.file and not is_changing and (is_saved or is_retry):
                await self._try(admin, last, is_saved)
                self._behind_since = None
                default.look_again()
            # A policy may also arrive through the admin API. A restarting control plane is asked again.
            with contextlib.suppress(UserError):
                await default.retire_if_superseded()

    async def keep_reporting(self, admin: AdminClient) -> None:
        while True:
            await self.report(admin)
            await asyncio.sleep(REPORT_SECONDS)

    async def report(self, admin: AdminClient) -> None:
        fault = self._fault
        if self.file and not fault and time.monotonic() - (self._behind_since or float("inf")) > SLOW_SECONDS:
            fault = FileFault(
                problem=f"the last save of {self.file.path} is not applied yet",
                advice="The file keeps changing, or one of its documents is slow to fetch or compile.",
            )
        source = self._source or (self.file.source if self.file else "")
        with contextlib.suppress(Failure):
            reply = await admin.call(
                "ReportFile", FileReport(source=source, fault=fault, starting=not self.is_ready)
            )
            is_news = reply.version != self._version
            self._is_due |= is_news if self._fault else reply.apply_again and (is_news or not self._was_asked)
            self._version, self._was_asked = reply.version, reply.apply_again

    async def _try(self, admin: AdminClient, last: LastApplied, is_saved: bool) -> None:
        """A retry is silent unless its outcome is new."""
        assert self.file
        self._is_due = self._may_pass = False
        had_fault = self._fault is not None
        if is_saved:
            self._backoff.reset()
        try:
            await asyncio.to_thread(self._load)
            # A save that began meanwhile may have been read in part. It is applied when it has come to rest.
            if self._watch.stirred():
                return
            response = await self._apply(admin, last, repeat=is_saved)
        except UserError as error:
            self._may_pass = self._could_pass(error)
            self._backoff.fail()
            advice = f"{LAST_GOOD} " + (
                "`up` keeps trying."
                if self._may_pass and isinstance(error, Failure)
                else "Mend the file and save it."
            )
            advice += FIXED_VARIABLES if "the environment variable" in str(error) else ""
            self._tell(f"{self.file.path} is not applied: {error}", advice, repeat=is_saved)
        else:
            is_mended = had_fault and not self._fault
            if response and (
                is_saved or is_mended or response.created or response.updated or response.deleted
            ):
                report(response)
        await self.report(admin)

    def _could_pass(self, error: UserError) -> bool:
        """What the control plane finds invalid stays so, unless it is in a document at a URL."""
        if not isinstance(error, Failure):
            # Reading costs little, and a file that was missing may not be among those that are watched.
            return True
        return error.status != "INVALID_ARGUMENT" or any(
            is_url(one.openapi) for one in self.resources.backends
        )

    def _tell(self, problem: str, advice: str, repeat: bool) -> None:
        fault = FileFault(problem=problem, advice=advice)
        if repeat or fault != self._fault:
            note(f"{problem}\n{advice}")
        self._fault = fault

    def _load(self) -> None:
        if self.file:
            try:
                tree = self.file.parse()
                self.resources = self.file.resolve(tree)
                # `backends: []` is meant, whereas a failed write leaves nothing or a bare key.
                self._is_empty = all(value is None for value in tree.values())
            finally:
                self._watch.add(self.file.inputs)

    async def _apply(
        self, admin: AdminClient, last: LastApplied, repeat: bool = True
    ) -> ApplyResponse | None:
        """None if the file waits for `toolway apply`."""
        assert self.file
        path, text, empty = self.file.path, self.file.content, self._is_empty
        is_cut = last.is_cut_short(text)
        flags = {"only_narrow": is_cut, "follow": not self._source, "take_over": self._take_over}
        try:
            response = await apply_file(
                admin, self.file, self.resources, self._source, prune=not empty, keep=empty, **flags
            )
        except Failure as failure:
            if not (is_cut and failure.status == "FAILED_PRECONDITION"):
                raise
            advice = f"{LAST_GOOD} If the file is whole, run: toolway apply {path} --prune"
            self._tell(f"{path} is not applied. {failure}", advice, repeat)
            return None
        if response.orphaned:
            self._tell(
                f"{path} is empty, so nothing is pruned.", "To remove all, write `backends: []`.", repeat
            )
        else:
            self._fault = None
            last.remember(text)
        return response
