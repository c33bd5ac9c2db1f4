"""The `Backend` of each kind of mounted tool. The built-in tools are in `dataplane/builtins`."""

from typing import Any

from dataplane.backends.mount import Mount
from dataplane.backends.rest.request import Built
from dataplane.calls.exchange import exchange_with
from dataplane.credentials import Credentials
from dataplane.edge.upstream import RelayedUpstream
from dataplane.pipeline.invocation import Backend, Invocation
from dataplane.pipeline.isolation import Isolation
from dataplane.pipeline.mcp_tool import McpTool
from dataplane.protocol.results import Result, text_result
from dataplane.routing.state import ServingState
from dataplane.routing.user_catalogs import load_user_catalogs
from toolway.catalog import Tool


class Backends:
    def __init__(self, isolation: Isolation, credentials: Credentials, state: ServingState) -> None:
        self._isolation, self._credentials, self._state = isolation, credentials, state

    def of(self, mount: Mount, tool: Tool) -> Backend:
        if tool.connects:
            accounts = mount.upstream if isinstance(mount.upstream, RelayedUpstream) else self._credentials
            return ConnectTool(mount, accounts, self._state)
        return RestTool(mount) if mount.rest else McpTool(mount, self._isolation)


class RestTool(Backend):
    def __init__(self, mount: Mount) -> None:
        assert mount.rest
        self._mount, self._rest = mount, mount.rest

    async def call(self, invocation: Invocation) -> None:
        arguments: dict[str, Any] | Built | None = invocation.arguments
        if arguments is None and invocation.large:
            arguments = invocation.large.request
        assert arguments is not None
        exchange = exchange_with(self._mount, invocation.call, invocation.record)
        slots, subject = self._mount.upstream.concurrency, exchange.caller.subject
        await slots.acquire(subject)
        try:
            invocation.result = await self._rest.call(invocation.tool, arguments, exchange)
        finally:
            slots.release(subject)
        invocation.record.status = invocation.result.status


class ConnectTool(Backend):
    """`<backend>__connect`, by which a user connects their own account. It never reaches the backend."""

    def __init__(self, mount: Mount, credentials: Credentials | RelayedUpstream, state: ServingState) -> None:
        self._mount, self._credentials, self._state = mount, credentials, state

    async def call(self, invocation: Invocation) -> None:
        view, config, catalogs = invocation.call.view, self._mount.config, self._mount.user_catalogs
        is_connected, text = await self._credentials.connect(config, view.caller, invocation.arguments or {})
        # The tools of an account that has stopped working stay, so that a call of one gives the new link.
        if is_connected and self._mount.catalog and self._mount.catalog.per_user:
            catalogs.pop(view.caller.subject, None)
            await load_user_catalogs(view)
            if (own := catalogs.get(view.caller.subject)) and not (own.catalog.tools or own.loading):
                # The listing was the account's first use, and may have shown that it does not work.
                is_connected, why = await self._credentials.connect(config, view.caller, {})
                text = (
                    f"{config.name} lists no tools: it is down, or refuses the account. {why}"
                    if is_connected
                    else why
                )
        self._state.changed.set()
        invocation.result = Result(text_result(text))
