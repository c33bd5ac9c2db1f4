"""One version of the whole config, as a worker or retrieval service holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from toolway.catalog import Catalog, Tool
from toolway.cluster.config_version import ConfigVersion
from toolway.v1.access_pb2 import AdminRole, Identity, Issuer, Limit, Policy, Toolset
from toolway.v1.backend_pb2 import Backend
from toolway.v1.knowledge_pb2 import Prerequisite, RewriteRule
from toolway.v1.oversight_pb2 import Approval, Guard


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """Never changed once built. Every mapping is keyed by name.

    A mapping, resource or catalog that a new version leaves alone is the same object in both
    snapshots, so `is` tells what needs to be built again.
    """

    version: ConfigVersion = field(default_factory=ConfigVersion)
    backends: Mapping[str, Backend] = field(default_factory=dict)
    identities: Mapping[str, Identity] = field(default_factory=dict)
    policies: Mapping[str, Policy] = field(default_factory=dict)
    issuers: Mapping[str, Issuer] = field(default_factory=dict)
    toolsets: Mapping[str, Toolset] = field(default_factory=dict)
    limits: Mapping[str, Limit] = field(default_factory=dict)
    rewrite_rules: Mapping[str, RewriteRule] = field(default_factory=dict)
    prerequisites: Mapping[str, Prerequisite] = field(default_factory=dict)
    admins: Mapping[str, AdminRole] = field(default_factory=dict)
    approvals: Mapping[str, Approval] = field(default_factory=dict)
    guards: Mapping[str, Guard] = field(default_factory=dict)
    # By backend. One that was never discovered, or whose catalog failed to load, has none.
    catalogs: Mapping[str, Catalog] = field(default_factory=dict)
    # Every tool by its listed name, ordered by backend name and then as in its catalog.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    # For workers only; the current key comes first.
    sealing_keys: tuple[bytes, ...] = ()
