"""What the rest of a worker asks of an MCP backend, whether this worker calls it or an edge worker does.

`server.py` and `session.py` say what each method means.
"""

from collections.abc import Awaitable
from typing import Any, Protocol

from msgspec import Raw

from dataplane.backends.mcp.session import Reply
from dataplane.backends.transport.deadline import Deadline
from dataplane.protocol.exchange import Binding, ClientProfile, Exchange, Listener, Params
from toolway.catalog import Catalog, Listing, Tool
from toolway.identity import Caller
from toolway.v1.backend_pb2 import Backend


class McpSession(Protocol):
    @property
    def is_open(self) -> bool: ...

    @property
    def is_modern(self) -> bool: ...

    def request(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        *,
        tool: Tool | None = None,
        replica: str | None = None,
        deadline: Deadline | None = None,
    ) -> Awaitable[Reply]: ...

    async def notify(self, method: str, params: Params) -> None: ...

    def list_changes(self, *, may_be_unheard: bool) -> int: ...

    async def read_list(self, kind: str) -> list[Raw]: ...

    async def listen(self) -> None: ...

    def unlisten(self) -> None: ...

    async def subscribe(self, uri: str, *, insist: bool = False) -> None: ...

    async def unsubscribe(self, uri: str) -> None: ...

    async def close(self) -> None: ...

    async def detach(self) -> None: ...


class McpBackend(Protocol):
    def session(
        self,
        key: str,
        caller: Caller,
        client: ClientProfile,
        listener: Listener,
        binding: Binding | None = None,
    ) -> McpSession: ...

    def known_stateful(self, client: ClientProfile) -> bool | None: ...

    async def stateful(self, client: ClientProfile, caller: Caller | None = None) -> bool: ...

    async def discover(
        self, caller: Caller | None = None, known: Catalog | None = None, session: Any = None
    ) -> Listing:
        """`session` is one that this backend made."""

    def set_limits(self, config: Backend) -> None: ...

    def retire(self) -> None: ...

    async def close(self) -> None: ...
