"""Builds a backend's catalog, from bytes to bytes so that it can run in another process."""

import difflib
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from toolway.catalog import Catalog, decode_catalog, decode_listing, encode_catalog, pack, unpack
from toolway.names import assign_names
from toolway.per_user import with_connect_tool
from toolway.shaping import catalog_of
from toolway.v1.admin_pb2 import CatalogChange
from toolway.v1.backend_pb2 import Backend

# Diffing takes quadratic time at worst, so longer definitions are shown whole: the old, then the new.
MAX_DIFFED_LINES = 3000
# Keeps a mount's record, which every status carries, small.
MAX_SKIPPED = 500


@dataclass(frozen=True, slots=True)
class Job:
    # An encoded `Backend`, without secrets.
    settings: bytes
    # A packed document with its files, or an encoded listing.
    source: bytes
    names: bytes = b""
    # The catalog being served, when the backend and not an admin brings the new source.
    served: bytes = b""


@dataclass(frozen=True, slots=True)
class Built:
    catalog: bytes
    names: bytes
    tools: int
    skipped: list[str]
    # An encoded `CatalogChange`, empty if the definitions are those being served.
    change: bytes


def pack_document(root: str, files: dict[str, bytes]) -> bytes:
    return pack((root, dict(sorted(files.items()))))


def build(job: Job) -> Built:
    backend = Backend.FromString(job.settings)
    served = decode_catalog(job.served) if job.served else None
    if backend.openapi:
        from controlplane.openapi import compile_document

        root, files = unpack(job.source, tuple[str, dict[str, bytes]])
        catalog = compile_document(backend, root, files, served)
    else:
        catalog = catalog_of(backend, decode_listing(job.source))
    catalog = with_connect_tool(backend, catalog)
    given = unpack(job.names, dict[str, str]) if job.names else {}
    names = assign_names(catalog.tools, given, {override.name for override in backend.tools.values()})
    skipped = catalog.skipped[:MAX_SKIPPED]
    if len(catalog.skipped) > MAX_SKIPPED:
        skipped.append(f"and {len(catalog.skipped) - MAX_SKIPPED} more")
    change = _compare(served, catalog).SerializeToString() if served else b""
    return Built(
        encode_catalog(catalog), pack(dict(sorted(names.items()))), len(catalog.tools), skipped, change
    )


def _compare(before: Catalog, after: Catalog) -> CatalogChange:
    old, new = _definitions(before), _definitions(after)
    change = CatalogChange()
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) == new.get(name):
            continue
        was, now = _lines(old.get(name)), _lines(new.get(name))
        if was == now:
            continue
        if len(was) + len(now) > MAX_DIFFED_LINES:
            lines = [f"-{line}" for line in was] + [f"+{line}" for line in now]
        else:
            lines = list(difflib.unified_diff(was, now, lineterm=""))[2:]
        kind = "changed" if was and now else "added" if now else "removed"
        change.definitions.add(name=name, kind=kind, diff="\n".join(lines))
    return change


def _definitions(catalog: Catalog) -> dict[str, tuple[bytes, bytes]]:
    """All that a backend says to a model, and for REST where each call goes."""
    found = {tool.name: (tool.detail or tool.definition, tool.outline) for tool in catalog.tools}
    found |= {f"prompt:{prompt['name']}": (msgspec.json.encode(prompt), b"") for prompt in catalog.prompts}
    if catalog.origins:
        found["server:origins"] = msgspec.json.encode(catalog.origins), b""
    if catalog.description:
        found["server:instructions"] = msgspec.json.encode(catalog.description), b""
    return found


def _lines(definition: tuple[bytes, bytes] | None) -> list[str]:
    """Escaped to ASCII, which shows a reviewer the invisible characters that could hide instructions."""
    if definition is None:
        return []
    text, outline = definition
    lines = json.dumps(msgspec.json.decode(text), indent=1, sort_keys=True).splitlines()
    if outline:
        operation: dict[str, Any] = msgspec.msgpack.decode(outline)
        lines.insert(0, json.dumps(f"{operation['method'].upper()} {operation['path']}"))
    return lines
