"""Shapes the tools that a server lists to one user or one session, and that no admin has seen."""

from toolway.catalog import Catalog, Listing
from toolway.catalog.shaping import ToolSettings, catalog_of
from toolway.cluster.snapshot import Snapshot
from toolway.policy.near_misses import without_missed
from toolway.v1.backend_pb2 import Backend


def own_catalog(backend: Backend, listing: Listing, snapshot: Snapshot) -> Catalog:
    """No review stands between these tools and the rules, so their hints and names lift none."""
    catalog = catalog_of(backend, listing)
    catalog.tools = without_missed(snapshot, backend.name, catalog)
    for tool in () if backend.trust_hints else catalog.tools:
        tool.stated_hints = ToolSettings(backend, tool.source).stated_hints()
    return catalog
