"""What all the sessions of one MCP backend have in common on a worker."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from dataplane.backends.mcp.connections.connector import Connector
from dataplane.backends.mcp.mirroring import Mirroring
from dataplane.backends.transport.deadline import Timeouts, seconds
from dataplane.backends.transport.replicas import Replicas
from toolway.v1.backend_pb2 import Backend

if TYPE_CHECKING:
    from dataplane.backends.mcp.session import BackendSession

# Frees what callers have left behind, and does so before the Python SDK's servers drop a session.
DEFAULT_IDLE_TIMEOUT = 25 * 60.0
# Every session hears of the same change, and some servers announce one to each new session.
STALE_INTERVAL_SECONDS = 1.0


class Shared:
    def __init__(
        self, config: Backend, connector: Connector, replicas: Replicas, on_stale: Callable[[], None]
    ) -> None:
        self.config, self.connector, self.replicas = config, connector, replicas
        self.timeouts = Timeouts(config)
        self.idle_timeout = seconds(config.idle_timeout, DEFAULT_IDLE_TIMEOUT)
        self.mirroring = Mirroring()
        # Those that hold something open.
        self.sessions: set[BackendSession] = set()
        # A newer config has replaced this one, and its sessions may be carrying on under that.
        self.retired = False
        self._on_stale = on_stale
        self._quiet = self._pending = False

    def stale(self) -> None:
        """Report that the catalog may be out of date: at once, and then at most once an interval."""
        self._pending = True
        if not self._quiet:
            self._report()

    def _report(self) -> None:
        self._quiet, self._pending = self._pending, False
        if self._quiet:
            asyncio.get_running_loop().call_later(STALE_INTERVAL_SECONDS, self._report)
            self._on_stale()
