"""What a worker exports of its state."""

from collections.abc import Callable, Sized

from dataplane.backends.mount import Mount
from dataplane.routing.state import ServingState
from dataplane.sessions.streams import Streams
from dataplane.sessions.table import SessionTable
from toolway.telemetry.metrics import reading


def export_readings(state: ServingState, table: SessionTable, calls: Sized, streams: Streams) -> None:
    def by_backend(name: str, description: str, read: Callable[[Mount], float]) -> None:
        def read_all() -> dict[str, float]:
            return {mount.name: read(mount) for mount in state.config.mounts.values()} if state.config else {}

        reading(f"toolway.backend.{name}", description, read_all, "toolway.backend")

    reading("toolway.worker.sessions", "Sessions that the worker owns.", lambda: len(table.sessions))
    reading("toolway.worker.calls", "Requests in flight.", lambda: len(calls))
    reading("toolway.worker.streams", "Open event streams.", lambda: len(streams.feeds))
    by_backend(
        "tools", "Tools in the catalog.", lambda mount: len(mount.catalog.tools) if mount.catalog else 0
    )
    by_backend("replicas", "Configured replicas.", lambda mount: mount.upstream.replica_counts()[0])
    by_backend(
        "healthy_replicas", "Replicas that take calls.", lambda mount: mount.upstream.replica_counts()[1]
    )
