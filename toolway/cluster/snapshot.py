"""One version of the whole config, as a worker or retrieval service holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from toolway.catalog import Catalog, Tool
from toolway.v1.access_pb2 import Identity, Issuer, Limit, Policy, Toolset
from toolway.v1.backend_pb2 import Backend
from toolway.v1.knowledge_pb2 import Prerequisite, RewriteRule


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """Never changed once built. Every mapping is keyed by name.

    A mapping, resource or catalog that a new version leaves alone is the same object in both
    snapshots, so `is` tells what needs to be built again.
    """

    # "<store id>/<number>"
    version: str = ""
    backends: Mapping[str, Backend] = field(default_factory=dict)
    identities: Mapping[str, Identity] = field(default_factory=dict)
    policies: Mapping[str, Policy] = field(default_factory=dict)
    issuers: Mapping[str, Issuer] = field(default_factory=dict)
    toolsets: Mapping[str, Toolset] = field(default_factory=dict)
    limits: Mapping[str, Limit] = field(default_factory=dict)
    rewrite_rules: Mapping[str, RewriteRule] = field(default_factory=dict)
    prerequisites: Mapping[str, Prerequisite] = field(default_factory=dict)
    # By backend. One that was never discovered, or whose catalog failed to load, has none.
    catalogs: Mapping[str, Catalog] = field(default_factory=dict)
    # Every tool by its listed name, ordered by backend name and then as in its catalog.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    # For workers only; the current key comes first.
    sealing_keys: tuple[bytes, ...] = ()


def is_behind(version: str, other: str) -> bool:
    """Whether `version` is older than `other`, or comes from another store."""
    store, _, number = version.rpartition("/")
    other_store, _, other_number = other.rpartition("/")
    return store != other_store or int(number or 0) < int(other_number or 0)
