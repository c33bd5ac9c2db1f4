"""All that a worker derives from one snapshot. A request keeps the `Config` that it began with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataplane.backends.mount import Mount, Upstream
from dataplane.guards.selection import Guards
from dataplane.routing.rate_limits import Limits, Shard
from toolway.cluster.snapshot import Snapshot
from toolway.cooperative import paced
from toolway.identity import Authenticator
from toolway.policy import Access
from toolway.policy.approvals import ApprovalRule
from toolway.secrets.sealing import KeyRing
from toolway.v1.backend_pb2 import Backend


@dataclass(frozen=True, slots=True, eq=False)
class Config:
    snapshot: Snapshot
    authenticator: Authenticator
    access: Access
    limits: Limits
    # By name. It is the same object for as long as no rule changes.
    approvals: list[ApprovalRule]
    guards: Guards
    keys: KeyRing
    mounts: dict[str, Mount]
    # Those that show each user a catalog of their own.
    per_user: list[Mount]
    # What views work out once for all callers with the same rights.
    memo: dict[Any, Any] = field(default_factory=dict)
    # The same for pages of `tools/list`, which are bounded by their size.
    pages: dict[Any, bytes] = field(default_factory=dict)
    # The pipeline's route for each tool that was called, by listed name.
    routes: dict[str, Any] = field(default_factory=dict)


async def build_config(
    snapshot: Snapshot,
    previous: Config | None,
    audience: str | None,
    shard: Callable[[], Shard],
    connect: Callable[[Backend, list[str]], Upstream],
    guards: Guards,
) -> Config:
    """Reuses what has not changed, and lets calls run between its steps."""
    mounts = {}
    for name, backend in sorted(snapshot.backends.items()):
        catalog = snapshot.catalogs.get(name)
        mount = previous.mounts.get(name) if previous else None
        if mount is None or mount.config is not backend or mount.catalog is not catalog:
            urls = list(backend.urls or (catalog.urls if catalog else ()))
            kept = mount.upstream if mount and mount.upstream.serves(backend, urls) else None
            mount = Mount(backend, catalog, kept or connect(backend, urls))
            # Bytes keep their hash, so comparing a client's tool lists then holds up no call.
            async for tool in paced(catalog.tools if catalog and previous else ()):
                hash(tool.definition)
            await asyncio.sleep(0)
        mounts[name] = mount
    authenticator = Authenticator(snapshot, audience, previous.authenticator if previous else None)
    await asyncio.sleep(0)
    access = Access(snapshot, previous.access if previous else None)
    async for _ in paced(access.preparing()):
        pass
    limits = Limits(snapshot, previous.limits if previous else None, shard)
    if previous and previous.snapshot.approvals is snapshot.approvals:
        approvals = previous.approvals
    else:
        approvals = [
            ApprovalRule(snapshot.approvals[name]) async for name in paced(sorted(snapshot.approvals))
        ]
    per_user = [mount for mount in mounts.values() if mount.catalog and mount.catalog.per_user]
    keys = KeyRing(snapshot.sealing_keys)
    return Config(snapshot, authenticator, access, limits, approvals, guards, keys, mounts, per_user)
