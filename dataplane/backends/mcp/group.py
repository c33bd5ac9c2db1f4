"""The sessions of one MCP backend on a worker, and what they use in common."""

from collections.abc import Callable
from typing import Protocol

from dataplane.backends.mcp.connections.connector import Connector
from dataplane.backends.mcp.mirroring import Mirroring
from dataplane.backends.outbound import OutboundClient
from dataplane.backends.transport.deadline import seconds
from toolway.v1.backend_pb2 import Backend

# Frees what callers have left behind, and does so before the Python SDK's servers drop a session.
DEFAULT_IDLE_TIMEOUT = 25 * 60.0
# Every session hears of the same change, and some servers announce one to each new session.
STALE_INTERVAL_SECONDS = 1.0


class OpenSession(Protocol):
    def check_idle(self) -> None: ...

    async def detach(self) -> None: ...


class SessionGroup:
    def __init__(self, config: Backend, outbound: OutboundClient, on_stale: Callable[[], None]) -> None:
        self.name, self.is_shared = config.name, config.isolation == "shared"
        self.outbound, self.clock = outbound, outbound.clock
        self.connector = Connector(config, outbound)
        self.idle_timeout = seconds(config.idle_timeout, DEFAULT_IDLE_TIMEOUT)
        self.mirroring = Mirroring(self.stale)
        # The sessions that hold something open.
        self.sessions: set[OpenSession] = set()
        # A newer config has replaced this one, and its sessions may be carrying on under that.
        self.retired = False
        self._on_stale = on_stale
        self._quiet = self._pending = False

    def set_limits(self, config: Backend) -> None:
        if self.connector.children:
            self.connector.children.set_limits(config)
        before, self.idle_timeout = self.idle_timeout, seconds(config.idle_timeout, DEFAULT_IDLE_TIMEOUT)
        if self.idle_timeout < before:
            for session in list(self.sessions):
                session.check_idle()

    def stale(self) -> None:
        """Report that the catalog may be out of date: at once, and then at most once an interval."""
        self._pending = True
        if not self._quiet:
            self._report()

    def _report(self) -> None:
        self._quiet, self._pending = self._pending, False
        if self._quiet:
            self.clock.call_later(STALE_INTERVAL_SECONDS, self._report)
            self._on_stale()
