"""Reads a folder of config files as one config."""

import os
from collections.abc import Iterator
from pathlib import Path

from toolway.errors import UserError
from toolway.v1.resources_pb2 import Resources
from toolway_cli.config.file import RESOURCE_FAULT, ConfigFile, IsDocument

SUFFIXES = (".yaml", ".yml", ".json")


class ConfigFolder:
    """Every YAML or JSON file in it counts, but for hidden ones, documents, and files that another names."""

    def __init__(self, path: Path, *, stand_ins: bool = False) -> None:
        self.path, self._stand_ins = path, stand_ins
        self._homes: dict[tuple[str, str], ConfigFile] = {}

    @property
    def source(self) -> str:
        return str(self.path.resolve())

    def load(self) -> Resources:
        loaded: dict[Path, tuple[ConfigFile, Resources]] = {}
        faults: dict[Path, str] = {}
        named: set[Path] = set()
        # Config files are small, so they come first and spare the parsing of the documents that they name.
        for path in sorted(self._candidates(), key=lambda path: path.lstat().st_size):
            if path.resolve() in named:
                continue
            file = ConfigFile(path, stand_ins=self._stand_ins)
            try:
                loaded[path] = file, file.load()
                # A failed write leaves such a file, and the resources that it held would be pruned.
                if not file.content.strip():
                    faults[path] = f"{path} is empty. Delete it, or give it a comment."
            except IsDocument:
                continue
            except UserError as error:
                faults[path] = str(error)
            named.update(each.resolve() for each in file.inputs - {path})
        if found := [faults[path] for path in sorted(faults) if path.resolve() not in named]:
            raise UserError("\n".join(found))
        if not loaded:
            raise UserError(f"{self.path} holds no config file. Such a file ends in {', '.join(SUFFIXES)}.")
        whole = Resources()
        for path in sorted(loaded):
            self._note_homes(*loaded[path])
            whole.MergeFrom(loaded[path][1])
        return whole

    def locate(self, refusal: str) -> str:
        """Put the file and line before each resource that the control plane found fault with."""
        return RESOURCE_FAULT.sub(
            lambda at: home.locate(at[0]) if (home := self._homes.get((at[1], at[2]))) else at[0], refusal
        )

    def _note_homes(self, file: ConfigFile, resources: Resources) -> None:
        for kind, listed in resources.ListFields():
            for name in filter(None, (resource.name for resource in listed)):
                if (other := self._homes.setdefault((kind.name, name), file)) is not file:
                    raise UserError(
                        file.locate(f"{kind.name}/{name}: {other.path} has one of this name too.")
                    )

    def _candidates(self) -> Iterator[Path]:
        def refuse(error: OSError) -> None:
            # Leaving a folder out would prune its resources.
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

        for folder, folders, names in os.walk(self.path, onerror=refuse, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for name in names:
                if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                    yield Path(folder, name)


Config = ConfigFile | ConfigFolder


def config_at(path: Path, *, stand_ins: bool = False) -> Config:
    """With `stand_ins`, a secret that is not at hand is no fault."""
    return (ConfigFolder if path.is_dir() else ConfigFile)(path, stand_ins=stand_ins)
