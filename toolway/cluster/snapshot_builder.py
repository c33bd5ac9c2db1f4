"""Builds each snapshot from the one before and a delta, in steps short enough to run between calls."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec
import zstandard

from toolway.catalog import Catalog, Tool, load_catalog
from toolway.cluster.config_version import ConfigVersion
from toolway.cluster.snapshot import Snapshot
from toolway.v1.config_pb2 import Delta
from toolway.v1.resources_pb2 import Resources

KINDS = tuple(field.name for field in Resources.DESCRIPTOR.fields)
# Resources or tools handled before other tasks get a turn: about a millisecond's work.
STEP = 1000


class SnapshotBuilder:
    """A member's copy of the config. It takes every delta, also one that the member then refuses."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        # The hash of each catalog in the snapshot, by backend.
        self.hashes: dict[str, str] = {}
        # Why a backend's catalog failed to load.
        self.faults: dict[str, str] = {}

    async def advance(self, delta: Delta) -> Snapshot:
        before = self.snapshot
        # A resource keeps its whole message alive, so part these from the catalogs' bytes.
        changed = Resources()
        changed.CopyFrom(delta.changed)
        parts: dict[str, Any] = {}
        for kind in KINDS:
            removed = [gone.name for gone in delta.removed if gone.kind == kind]
            parts[kind] = await _merge(getattr(before, kind), getattr(changed, kind), removed, delta.full)
        catalogs = await self._catalogs(delta, parts["backends"])
        keys = tuple(delta.sealing_keys)
        self.snapshot = dataclasses.replace(
            before,
            version=ConfigVersion(delta.version),
            catalogs=catalogs,
            tools=before.tools if catalogs is before.catalogs else await index_tools(catalogs),
            sealing_keys=keys if keys and keys != before.sealing_keys else before.sealing_keys,
            **parts,
        )
        return self.snapshot

    async def _catalogs(self, delta: Delta, backends: Mapping[str, object]) -> Mapping[str, Catalog]:
        before = self.snapshot.catalogs
        held = {digest: before[name] for name, digest in self.hashes.items()}
        kept = {} if delta.full else backends
        hashes = {name: digest for name, digest in self.hashes.items() if name in kept}
        faults = {name: fault for name, fault in self.faults.items() if name in kept}
        for name, blob in delta.catalogs.items():
            hashes.pop(name, None)
            faults.pop(name, None)
            if not blob.hash:
                continue
            try:
                if blob.hash not in held:
                    held[blob.hash] = await load_in_steps(blob.data)
                hashes[name] = blob.hash
            except (msgspec.MsgspecError, zstandard.ZstdError, ValueError) as error:
                faults[name] = f"the catalog of {name} failed to load: {error}"
        same = hashes == self.hashes
        self.hashes, self.faults = hashes, faults
        return before if same else {name: held[hashes[name]] for name in sorted(hashes)}


async def load_in_steps(blob: bytes) -> Catalog:
    for catalog in load_catalog(blob):  # noqa: B007
        await asyncio.sleep(0)
    return catalog


async def index_tools(catalogs: Mapping[str, Catalog]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for name in sorted(catalogs):
        for tool in catalogs[name].tools:
            tools[tool.listed] = tool
            if not len(tools) % (4 * STEP):
                await asyncio.sleep(0)
    return tools


async def _merge(
    before: Mapping[str, Any], changed: Any, removed: list[str], full: bool
) -> Mapping[str, Any]:
    if not (changed or removed or full):
        return before
    after = {} if full else dict(before)
    differs = False
    for count, resource in enumerate(changed, 1):
        name = resource.name
        held = before.get(name)
        if held is not None and held == resource:
            after[name] = held
        else:
            after[name] = resource
            differs = True
        if not count % (STEP // 2):
            await asyncio.sleep(0)
    for name in removed:
        after.pop(name, None)
    return after if differs or len(after) != len(before) else before
