"""Says what a write does to each resource. It names fields and never their values."""

from collections.abc import Iterator
from typing import Any

from controlplane.state.version import KINDS, MOUNTS, Draft, State
from toolway.v1.resources_pb2 import ResourceChange

# An override for each of thousands of tools would drown a reply.
MAX_FIELDS = 50


def changes_of(draft: Draft, before: State) -> Iterator[ResourceChange]:
    for (kind, name), new in sorted(draft.records.items(), key=lambda item: item[0]):
        if kind not in KINDS:
            continue
        old = before.tables[kind].get(name)
        if old is None or new is None:
            yield ResourceChange(kind=kind, name=name, verb="deleted" if new is None else "created")
            continue
        fields = list(_differences(old, new))
        source = getattr(draft.records.get((MOUNTS, name)), "source", "")
        if getattr(new, "openapi", "") and source not in ("", before.mount(name).source):
            fields.append("files")
        if len(fields) > MAX_FIELDS:
            fields[MAX_FIELDS:] = [f"and {len(fields) - MAX_FIELDS} more"]
        yield ResourceChange(kind=kind, name=name, verb="updated", fields=fields)


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    for field in old.DESCRIPTOR.fields:
        name, was, now = path + field.name, getattr(old, field.name), getattr(new, field.name)
        is_toggled = field.has_presence and old.HasField(field.name) != new.HasField(field.name)
        if name == "metadata":
            yield from ["metadata.source"] * (was.source != now.source)
        elif name == "etag" or (was == now and not is_toggled):
            continue
        elif field.message_type and field.message_type.GetOptions().map_entry:
            for key in sorted({*was, *now}):
                if key in was and key in now and _has_parts(was[key]):
                    yield from _differences(was[key], now[key], f"{name}.{key}.")
                elif was.get(key) != now.get(key):
                    yield f"{name}.{key}"
        elif _has_parts(was) and not is_toggled:
            yield from _differences(was, now, f"{name}.")
        else:
            yield name


def _has_parts(value: Any) -> bool:
    full_name = value.DESCRIPTOR.full_name if hasattr(value, "DESCRIPTOR") else ""
    return full_name.startswith("toolway.v1.") and full_name != "toolway.v1.Secret"
