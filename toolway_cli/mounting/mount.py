"""Puts new backends into a running gateway or, where none runs, into a config file."""

import contextlib
import shutil
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolway.errors import UserError
from toolway.v1.admin_pb2 import ApplyRequest, ExplainAccessRequest, ListToolsRequest
from toolway_cli import admin, locate, output
from toolway_cli.config.file import ConfigFile
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import CONFIG_FILES, Target, config_file_here
from toolway_cli.mounting.append import append
from toolway_cli.views.applying import report, served

Entry = dict[str, Any]


@dataclass(frozen=True)
class MountOptions:
    target: Target
    file: Path | None
    dry_run: bool
    replace: bool
    # Whether a name that is taken is passed over with a note, or is an error.
    skip_taken: bool
    as_json: bool

    def run(self, backends: list[Entry]) -> None:
        with contextlib.redirect_stdout(sys.stderr if self.as_json else sys.stdout):
            added = self._add(backends)
        if self.as_json:
            output.say_json({"added": [backend["name"] for backend in added]})

    def _add(self, backends: list[Entry]) -> list[Entry]:
        gateway = locate.running(locate.find_data_dir(self.target.data_dir))
        for backend in backends:
            if gateway and gateway.url in (*backend.get("urls", ()), *backend.get("command", ())):
                raise UserError(f"{backend['name']} is this gateway itself. Leave it out with --only.")
        if not self.file and (gateway or self.target.control):
            return admin.run(
                self.target, lambda api: self._into_gateway(api, backends, is_local=not self.target.control)
            )
        return self._into_file(self.file or config_file_here() or Path(CONFIG_FILES[0]), backends, gateway)

    def _new(self, backends: list[Entry], taken: Collection[str], advice: str) -> list[Entry]:
        for name in (backend["name"] for backend in backends if backend["name"] in taken):
            if not self.skip_taken:
                raise UserError(
                    f"There is a backend {name!r} already. Choose another with --name, or {advice}."
                )
            output.note(f"Left out {name!r}, which exists. To change it, {advice}.")
        return [backend for backend in backends if backend["name"] not in taken]

    def _check_programs(self, backends: list[Entry]) -> None:
        for backend in backends:
            program = backend.get("command", ["/"])[0]
            if "/" not in program and not shutil.which(program):
                if not self.skip_taken:
                    raise UserError(f"{program!r} is not a URL, a document or an installed program.")
                output.note(f"Warning: {backend['name']} needs {program!r}, which is not installed here.")

    async def _into_gateway(
        self, api: admin.AdminClient, backends: list[Entry], is_local: bool
    ) -> list[Entry]:
        if is_local:
            self._check_programs(backends)
        taken = () if self.replace else [backend.name for backend in await api.list("backends")]
        backends = self._new(backends, taken, "give --replace")
        if not backends:
            return []
        resources = ConfigFile(Path(CONFIG_FILES[0])).resolve(
            {"backends": {each["name"]: each for each in backends}}
        )
        with output.working("Mounting"):
            response = await api.call(
                "Apply", ApplyRequest(resources=resources, validate_only=self.dry_run, take_over=self.replace)
            )
            status = None if self.dry_run else await served(api)
        report(response, dry_run=self.dry_run)
        added = {backend["name"] for backend in backends}
        states = [state for state in status.backends if state.name in added] if status else []
        for state in states:
            if not state.error:
                output.say(f"{state.name} serves {output.count(state.tools, 'tool')}.")
            if state.tools and not await _is_usable(api, state.name):
                output.note(f"No policy lets anyone use it yet. Allow {state.name}__* in one.")
        if failed := [f"{state.name} is added, but fails: {state.error}" for state in states if state.error]:
            raise Failure("\n".join(failed), Exit.UNHEALTHY)
        return backends

    def _into_file(self, path: Path, backends: list[Entry], gateway: locate.Running | None) -> list[Entry]:
        self._check_programs(backends)
        file = ConfigFile(path)
        backends = self._new(backends, file.names("backends") if path.exists() else (), f"edit {path}")
        if not backends:
            return []
        names = ", ".join(backend["name"] for backend in backends)
        if self.dry_run:
            output.say(f"Would add {names} to {path}.")
            return backends
        append(path, backends)
        output.say(f"Added {names} to {path}.")
        if not (gateway and gateway.file == file.source):
            output.say(f"To serve it: toolway {'apply' if gateway or self.target.control else 'up'} {path}")
        return backends


async def _is_usable(api: admin.AdminClient, backend: str) -> bool:
    """Judged by its first tool."""
    page = await api.call("ListTools", ListToolsRequest(backend=backend, page_size=1))
    return any(
        [(await api.call("Explain", ExplainAccessRequest(tool=tool.name))).verdicts for tool in page.tools]
    )
