"""Builds a backend's catalog, from bytes to bytes so that it can run in another process."""

import difflib
import json
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from controlplane.catalogs import hints
from controlplane.catalogs.hints import Hints
from toolway.catalog import (
    Catalog,
    Outline,
    Tool,
    decode_catalog,
    decode_listing,
    encode_catalog,
    pack,
    unpack,
)
from toolway.catalog.names import assign_names
from toolway.catalog.plan import decode_plan
from toolway.catalog.shaping import catalog_of
from toolway.invisible import spelled_out
from toolway.oauth.per_user import with_connect_tool
from toolway.v1.admin_pb2 import CatalogChange
from toolway.v1.backend_pb2 import Backend

# Diffing takes quadratic time at worst, so longer definitions are shown whole: the old, then the new.
MAX_DIFFED_LINES = 3000
# Keeps a mount's record, which every status carries, small.
MAX_SKIPPED = 500
# So many names stay reserved after a backend has dropped their tools. Every change stores them anew.
MAX_FORMER_NAMES = 2000


@dataclass(frozen=True, slots=True)
class Job:
    # An encoded `Backend`, without secrets.
    settings: bytes
    # A packed document with its files, or an encoded listing.
    source: bytes
    names: bytes = b""
    # The catalog being served, when the backend and not an admin brings the new source.
    served: bytes = b""
    # The catalog being served, when an admin brings a document or its settings.
    applied_over: bytes = b""
    # Goes with `served`: the packed hints of former tools, by listed name.
    former_hints: bytes = b""


@dataclass(frozen=True, slots=True)
class Built:
    catalog: bytes
    names: bytes
    tools: int
    skipped: list[str]
    # An encoded `CatalogChange`, empty if the definitions are those being served.
    change: bytes
    former_hints: bytes = b""
    # The tools whose hints the backend has changed, each with the hints that it had.
    new_hints: list[tuple[Tool, Hints]] = field(default_factory=list)


def pack_document(root: str, files: dict[str, bytes]) -> bytes:
    return pack((root, dict(sorted(files.items()))))


def build(job: Job) -> Built:
    backend = Backend.FromString(job.settings)
    served = decode_catalog(job.served) if job.served else None
    if backend.openapi:
        from controlplane.openapi import compile_document

        root, files = unpack(job.source, tuple[str, dict[str, bytes]])
        applied_over = decode_catalog(job.applied_over) if job.applied_over else None
        catalog = compile_document(backend, root, files, served, applied_over=applied_over)
    else:
        catalog = catalog_of(backend, decode_listing(job.source), strict=not served)
    catalog = with_connect_tool(backend, catalog)
    given = unpack(job.names, dict[str, str]) if job.names else {}
    names = assign_names(catalog.tools, given, {override.name for override in backend.tools.values()})
    skipped = catalog.skipped[:MAX_SKIPPED]
    if len(catalog.skipped) > MAX_SKIPPED:
        skipped.append(f"and {len(catalog.skipped) - MAX_SKIPPED} more")
    change = _compare(served, catalog).SerializeToString() if served else b""
    listed = {tool.listed for tool in catalog.tools}
    known = unpack(job.former_hints, dict[str, Hints]) if job.former_hints else {}
    known |= {tool.listed: Hints.of(tool) for tool in served.tools} if served else {}
    # Former names come first, in the order in which their tools left.
    former = [name for name in names if name not in listed]
    if served:
        former = former[-max(MAX_FORMER_NAMES, len(served.tools)) :]
    former_hints = {name: known[name] for name in former if name in known}
    return Built(
        encode_catalog(catalog),
        pack({name: names[name] for name in (*former, *sorted(listed))}),
        len(catalog.tools),
        skipped,
        change,
        pack(former_hints) if former_hints else b"",
        hints.changed(backend, catalog.tools, known),
    )


def _compare(before: Catalog, after: Catalog) -> CatalogChange:
    old, new = _definitions(before), _definitions(after)
    change = CatalogChange()
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) == new.get(name):
            continue
        was, now = _lines(old.get(name, [])), _lines(new.get(name, []))
        if was == now:
            continue
        if len(was) + len(now) > MAX_DIFFED_LINES:
            lines = [f"-{line}" for line in was] + [f"+{line}" for line in now]
        else:
            lines = list(difflib.unified_diff(was, now, lineterm=""))[2:]
        kind = "changed" if was and now else "added" if now else "removed"
        change.definitions.add(name=name, kind=kind, diff="\n".join(lines))
    return change


def _definitions(catalog: Catalog) -> dict[str, list[bytes]]:
    """All that a backend says to a model, and for REST where each call goes, as JSON texts by name.

    A backend chooses its names and may give one to two things, so none replaces another.
    """
    found: dict[str, list[bytes]] = defaultdict(list)
    for tool in catalog.tools:
        if tool.plan:
            outline = msgspec.msgpack.decode(tool.outline, type=Outline)
            route = f"{outline.method.upper()} {decode_plan(tool.plan).server}{outline.path}"
            found[tool.name].append(msgspec.json.encode(route))
        found[tool.name].append(tool.detail or tool.definition)
    for prompt in catalog.prompts:
        found[f"prompt:{prompt['name']}"].append(msgspec.json.encode(prompt))
    for name, value in (("urls", catalog.urls), ("instructions", catalog.description)):
        if value:
            found[f"server:{name}"].append(msgspec.json.encode(value))
    return found


def _lines(texts: list[bytes]) -> list[str]:
    """Invisible characters could hide instructions from a reviewer, so they are spelled out."""
    shown = (
        json.dumps(msgspec.json.decode(text), indent=1, sort_keys=True, ensure_ascii=False) for text in texts
    )
    return [spelled_out(line) for text in shown for line in text.split("\n")]
