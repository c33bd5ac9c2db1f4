"""Takes up each new config: builds it beside the old one, swaps it in whole, and retires what it replaced."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable

from dataplane.backends.mount import Upstream
from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.credentials import Credentials
from dataplane.edge.sites import Sites
from dataplane.edge.upstream import RelayedUpstream
from dataplane.guards.selection import Guards, build_guards
from dataplane.pipeline import offload
from dataplane.routing.config import build_config
from dataplane.routing.rate_limits import Shard
from dataplane.routing.state import ServingState
from toolway.cluster.snapshot import Snapshot
from toolway.v1.backend_pb2 import Backend

# How often a backend that was replaced looks whether its last call has ended.
RETIRE_POLL_SECONDS = 0.2


class Reloader:
    """`on_stale` is told the name of a backend whose lists have changed."""

    def __init__(
        self,
        state: ServingState,
        calls: set[Call],
        credentials: Credentials,
        base_url: str,
        shard: Callable[[], Shard],
        on_stale: Callable[[str], None],
        sites: Sites,
    ) -> None:
        self._state, self._calls, self._credentials = state, calls, credentials
        self._base_url, self._shard, self._on_stale = base_url, shard, on_stale
        self._sites = sites

    async def apply(self, snapshot: Snapshot) -> None:
        """Raises to refuse the snapshot, and then nothing of it is in use."""
        old = self._state.config
        old_guards = old.guards if old else Guards()
        guards = await build_guards(snapshot.guards, old_guards, offload.run)
        new = await build_config(snapshot, old, self._base_url, self._shard, self._connect, guards)
        own = {name: one for name, one in snapshot.backends.items() if not self._sites.relays(one)}
        # Nothing below may wait or fail, so that no request sees half of the change.
        self._credentials.apply(dataclasses.replace(snapshot, backends=own))
        self._state.config = new
        old_guards.retire(guards)
        for name, mount in old.mounts.items() if old else ():
            if name not in new.mounts or new.mounts[name].upstream is not mount.upstream:
                spawn(self._retire(mount.upstream, replaced=name in new.mounts))
            elif new.mounts[name] is not mount:
                mount.upstream.set_limits(new.mounts[name].config)
        self._state.changed.set()

    def _connect(self, backend: Backend, urls: list[str]) -> Upstream:
        if self._sites.relays(backend):
            return RelayedUpstream(backend, urls, self._sites)
        on_stale = functools.partial(self._on_stale, backend.name)
        return Upstream(backend, urls, self._credentials.source(backend), on_stale)

    async def _retire(self, upstream: Upstream, *, replaced: bool) -> None:
        """Calls that began under the old config finish under it."""
        upstream.retire()
        while upstream.relayed_calls or any(self._may_use(call, upstream) for call in self._calls):
            await asyncio.sleep(RETIRE_POLL_SECONDS)
        await upstream.close(keep_state=replaced)

    def _may_use(self, call: Call, upstream: Upstream) -> bool:
        mount = call.record.mount
        return mount.upstream is upstream if mount else call.view.config is not self._state.config
