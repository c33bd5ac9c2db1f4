"""Reads a config file with the documents and secrets that it names."""

import functools
import operator
import os
import re
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from toolway import documents
from toolway.documents import references
from toolway.errors import UserError, nearest
from toolway.v1.backend_pb2 import Backend
from toolway.v1.resources_pb2 import Resources
from toolway_cli.config.reader import Fault, Place, Reader

# How the control plane starts each line of a refusal.
RESOURCE_FAULT = re.compile(r"^(\w+)/(\S+): ", re.MULTILINE)


class IsDocument(UserError):
    """The file is an OpenAPI document, and no config."""


class ConfigFile:
    """With `stand_ins`, a secret that is not at hand is no fault."""

    def __init__(self, path: Path, *, stand_ins: bool = False) -> None:
        self.path, self._stand_ins = path, stand_ins
        self.folder = path.absolute().parent
        # Every file that was read or sought, also by a `load` that failed.
        self.inputs = {path}
        self.secret_files: set[Path] = set()
        self._data = b""
        self._tree: Any = None

    @property
    def source(self) -> str:
        """Names the file in the store. A linked file keeps its name when the link is pointed elsewhere."""
        return str(self.folder.resolve() / self.path.name)

    @property
    def content(self) -> bytes:
        """As it was last read."""
        return self._data

    def parse(self) -> dict[str, Any]:
        try:
            self._data = self.path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None
        self._tree = documents.parse(self._data, str(self.path))
        if not isinstance(self._tree, dict | None):
            raise UserError(f"{self.path}:1: a config file starts with keys such as backends and policies.")
        if self._tree and ("openapi" in self._tree or "swagger" in self._tree):
            raise IsDocument(f"{self.path} is an OpenAPI document. Mount it with: toolway add {self.path}")
        if self._tree and ("mcpServers" in self._tree or "servers" in self._tree):
            raise UserError(f"{self.path} is an MCP client's file. Read it with: toolway import {self.path}")
        # `x-` keys hold YAML anchors.
        return {
            key: value
            for key, value in (self._tree or {}).items()
            if key != "$schema" and not str(key).startswith("x-")
        }

    def load(self) -> Resources:
        return self.resolve(self.parse())

    def resolve(self, tree: dict[str, Any]) -> Resources:
        reader = Reader(self.folder, self._spelling, stand_ins=self._stand_ins)
        try:
            resources = json_format.ParseDict(reader.message(tree, Resources.DESCRIPTOR, ()), Resources())
            for backend in resources.backends:
                self._resolve_paths(backend)
        except Fault as fault:
            where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault.place)
            raise UserError(f"{self._lines([fault.place])[0]}{where[1:]}: {fault}") from None
        except json_format.ParseError as error:
            raise UserError(f"{self.path}: {error}") from None
        finally:
            self.secret_files = reader.secret_files
            self.inputs |= reader.files
        return resources

    def names(self, kind: str) -> list[str]:
        return list(self._entries(kind))

    def key_of(self, identity: str) -> str:
        """Needs none of the file's other secrets."""
        entries = self._entries("identities")
        if identity not in entries:
            raise UserError(
                f"{self.path} has no identity {identity!r}.{nearest(identity, entries, or_all=True)}"
            )
        [found] = self.resolve({"identities": {identity: entries[identity]}}).identities
        keys = (found.api_key, *(extra.key for extra in found.api_keys))
        return next((key.value for key in keys if key.value), "")

    def _entries(self, kind: str) -> dict[str, Any]:
        listed = self.parse().get(kind)
        if isinstance(listed, dict) and "name" not in listed:
            return listed
        listed = listed if isinstance(listed, list) else [listed]
        return {str(entry.get("name")): entry for entry in listed if isinstance(entry, dict)}

    def locate(self, refusal: str) -> str:
        """Put the file and line before each resource that the control plane found fault with."""
        lines = iter(self._lines([self._place(at[1], at[2]) for at in RESOURCE_FAULT.finditer(refusal)]))
        return RESOURCE_FAULT.sub(lambda at: next(lines) + at[0], refusal)

    def _resolve_paths(self, backend: Backend) -> None:
        if backend.openapi and not documents.is_url(backend.openapi):
            document = self.folder / os.path.expanduser(backend.openapi)
            self.inputs.add(document)
            try:
                backend.openapi, files = references.gather(document)
            except UserError as error:
                raise Fault((*self._place("backends", backend.name), "openapi"), str(error)) from None
            backend.files.update(files)
            self.inputs.update(document.parent / name for name in files)
        # A command that names a file beside the config runs there. A worker may lack that folder otherwise.
        if backend.cwd or any(_is_beside(self.folder, word) for word in backend.command):
            backend.cwd = os.path.normpath(self.folder / os.path.expanduser(backend.cwd))

    def _place(self, kind: str, name: str) -> Place:
        entries = (self._tree or {}).get(kind)
        if isinstance(entries, list):
            found = [at for at, entry in enumerate(entries) if str(entry.get("name")) == name]
            return (kind, found[-1]) if found else ()
        return () if not entries else (kind, name) if name in entries else (kind,)

    def _lines(self, places: list[Place]) -> list[str]:
        known = [place for place in places if place and self._tree is not None]
        lines = dict(zip(known, documents.lines_of(self._data, known), strict=True))
        return [f"{self.path}:{lines[place]}: " if place in lines else "" for place in places]

    def _spelling(self, place: Place) -> str:
        return str(functools.reduce(operator.getitem, place, _as_typed(self._data)))


def _is_beside(folder: Path, word: str) -> bool:
    is_path = ("." in word or "/" in word) and not os.path.isabs(word)
    return is_path and os.path.exists(folder / word)


@functools.lru_cache(maxsize=1)
def _as_typed(data: bytes) -> Any:
    return documents.parse(data, "", as_text=True)
