"""Tells the resources that hold callers back from those that only give access.

A slip in the first kind fails open, so it is treated more strictly. A resource is judged by its fields, and
so a new kind that has `subjects` counts as restricting until it is listed here.
"""

from collections.abc import Iterator
from typing import Any

from toolway.cluster.snapshot import Snapshot
from toolway.v1.access_pb2 import Policy
from toolway.v1.resources_pb2 import Resources


def resources(snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    """Every resource that applies to `subjects`, with a name such as `policies/readers`."""
    for kind in Resources.DESCRIPTOR.fields:
        if kind.message_type and "subjects" in kind.message_type.fields_by_name:
            for name, resource in getattr(snapshot, kind.name, {}).items():
                yield f"{kind.name}/{name}", resource


def restricts(resource: Any) -> bool:
    if isinstance(resource, Policy):
        return bool(resource.deny or resource.built_ins.deny)
    # A resource with a `role` gives its subjects that role.
    return hasattr(resource, "subjects") and not hasattr(resource, "role")


def restricts_group(resource: Any, group: str = "") -> bool:
    """Whether a caller could gain by losing this group or, with none given, some group."""
    if "groups" in getattr(resource, "when", ""):
        return True
    named = (subject.removeprefix("group:") for subject in resource.subjects if subject.startswith("group:"))
    return restricts(resource) and any(group in ("", name) for name in named)
