"""Runs the control plane's own checks on a config, without a store, a network or secrets."""

from collections import Counter

from controlplane.catalogs.build import Job, build, pack_document
from controlplane.state import secret_fields, validation
from controlplane.state.version import KINDS
from toolway import policy
from toolway.catalog import Catalog, decode_catalog
from toolway.cluster.snapshot import Snapshot
from toolway.errors import UserError
from toolway.policy import near_misses
from toolway.v1.resources_pb2 import Resources


def validate(resources: Resources) -> list[str]:
    """Gives the warnings. Raises UserError with a line for each resource that an apply would refuse."""
    faults: list[str] = []
    warnings: list[str] = []
    catalogs: dict[str, Catalog] = {}
    for kind in KINDS:
        counts = Counter(resource.name for resource in getattr(resources, kind))
        faults += [f"{kind}/{name}: two resources have this name." for name in counts if counts[name] > 1]
        for resource in getattr(resources, kind):
            try:
                validation.check_name(kind, resource.name)
                validation.check(secret_fields.with_stand_ins(resource))
                if kind == "backends" and resource.files:
                    document = pack_document(resource.openapi, dict(resource.files))
                    settings = secret_fields.blanked(resource)
                    settings.ClearField("files")
                    built = build(Job(settings.SerializeToString(), document))
                    catalogs[resource.name] = decode_catalog(built.catalog)
                    warnings += (f"backends/{resource.name}: skipped {reason}" for reason in built.skipped)
            except UserError as error:
                faults.append(f"{kind}/{resource.name}: {error}")
    if faults:
        raise UserError("\n".join(faults))
    tables = {kind: {resource.name: resource for resource in getattr(resources, kind)} for kind in KINDS}
    tools = {tool.listed: tool for catalog in catalogs.values() for tool in catalog.tools}
    snapshot = Snapshot(catalogs=catalogs, tools=tools, **tables)  # type: ignore[arg-type]
    policy.check_config(snapshot)
    if misses := [f"{miss.title}: {miss}" for miss in near_misses.misspelt(Snapshot(), snapshot)]:
        raise UserError("\n".join(misses))
    # A team's folder names callers that are declared elsewhere.
    return warnings + policy.warnings(snapshot, of_subjects=bool(snapshot.identities or snapshot.issuers))
