"""Keeps the store of `toolway up` in step with its config file."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

from toolway.errors import UserError
from toolway.v1.admin_pb2 import ApplyResponse
from toolway.v1.resources_pb2 import Resources
from toolway_cli.admin import AdminClient
from toolway_cli.config.file import ConfigFile
from toolway_cli.exits import Exit, Failure
from toolway_cli.output import note
from toolway_cli.up.default_identity import DefaultIdentity
from toolway_cli.up.watch import STILL_SECONDS, FileWatch
from toolway_cli.views.applying import apply_file, report, some

POLL_SECONDS = 0.25
FIXED_VARIABLES = " `toolway up` has the variables that it started with: restart it, or use {file: PATH}."


class FileSync:
    def __init__(self, path: Path | None, source: str | None) -> None:
        """Reads the file, so that a fault in it is found before anything starts."""
        self.file = ConfigFile(path) if path else None
        self._source = source
        self._watch = FileWatch([path] if path else [])
        self._resources = Resources()
        self._is_empty = True
        self._load()

    async def start(self, admin: AdminClient, default: DefaultIdentity) -> None:
        if self.file:
            with contextlib.suppress(OSError):
                age = max(time.time() - self.file.path.stat().st_mtime, 0)
                await asyncio.sleep(STILL_SECONDS - age)
        if self._watch.stirred():
            while not self._watch.settled():
                await asyncio.sleep(POLL_SECONDS)
            self._load()
        is_new = await default.is_due(self._resources)
        if self.file:
            response = await self._apply(admin)
            if response.warnings or response.deleted or (response.created and not self._source):
                report(response)
        if is_new:
            await default.make()
        await default.retire_if_superseded()

    async def mention_other_files(self, admin: AdminClient) -> None:
        """After `up` on one file and then on another, the first file's resources are still there."""
        others = defaultdict(list)
        with contextlib.suppress(Failure):
            for kind in ("backends", "policies"):
                for resource in await admin.list(kind):
                    others[resource.metadata.source].append(f"{kind}/{resource.name}")
        for source, names in others.items():
            if os.path.isabs(source) and not (self.file and source == self.file.source):
                note(f"Also serving {some(names)}, from {source}. `toolway delete` removes them.")

    async def keep_applied(self, admin: AdminClient, default: DefaultIdentity) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._watch.settled():
                try:
                    await asyncio.to_thread(self._load)
                    report(await self._apply(admin))
                except UserError as error:
                    advice = FIXED_VARIABLES if "the environment variable" in str(error) else ""
                    note(f"{error}{advice}\nThe last good config stays in use.")
                    if isinstance(error, Failure) and error.code is Exit.UNREACHABLE:
                        self._watch.retry()
            # A policy may also arrive through the admin API. A restarting control plane is asked again.
            with contextlib.suppress(Failure):
                await default.retire_if_superseded()

    def _load(self) -> None:
        if self.file:
            try:
                tree = self.file.parse()
                self._resources = self.file.resolve(tree)
                # `backends: []` is meant, whereas a failed write leaves nothing or a bare key.
                self._is_empty = all(value is None for value in tree.values())
            finally:
                self._watch.add(self.file.inputs)

    async def _apply(self, admin: AdminClient) -> ApplyResponse:
        assert self.file
        empty = self._is_empty
        response = await apply_file(
            admin, self.file, self._resources, self._source, prune=not empty, keep=empty
        )
        if response.orphaned:
            note(f"{self.file.path} is empty, so nothing is pruned. To remove all, write `backends: []`.")
        return response
