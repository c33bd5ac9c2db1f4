"""The `Mcp-Name` and `Mcp-Param-*` headers of a request to a modern server."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec import Raw

from dataplane.backends.mcp.connections.base import Connection
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mcp.listing import read_list
from dataplane.backends.transport.deadline import Deadline
from dataplane.errors import HEADER_MISMATCH, RpcError
from dataplane.protocol.exchange import Exchange, Params
from dataplane.protocol.jsonrpc import read
from dataplane.protocol.methods import NAMED_BY, RUNS_TOOL
from dataplane.protocol.mirrors import encode_header
from toolway.catalog import Tool
from toolway.catalog.mirrors import Mirror, mirrors_in, mirrors_of
from toolway.cooperative import paced
from toolway.errors import UserError

_mirrors_in = functools.lru_cache(maxsize=1024)(mirrors_in)


class Mirroring:
    """`on_outdated` is called when a server turns out to have tools that differ from the catalog's."""

    def __init__(self, on_outdated: Callable[[], None] = lambda: None) -> None:
        self._on_outdated = on_outdated
        # From the server's own list, which is newer than the catalog and has the arguments that it hides.
        self._listed: dict[str, list[Mirror]] = {}

    async def learn(self, tools: Iterable[Any]) -> None:
        listed = {}
        async for tool in paced(read(tool, Any) for tool in tools):
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                # Shaping leaves such a tool out, and says why.
                with suppress(UserError):
                    listed[name] = mirrors_of(tool.get("inputSchema"))
        self._listed = listed

    async def request(
        self,
        connection: Connection,
        method: str,
        params: Params,
        exchange: Exchange,
        tool: Tool | None,
        deadline: Deadline,
    ) -> Raw:
        try:
            return await connection.request(
                method, params, exchange, deadline, self.headers(method, params, tool)
            )
        except RpcError as error:
            if error.code != HEADER_MISMATCH or method not in RUNS_TOOL:
                raise
        # The tool's schema is not the one that the gateway holds, and the call did not run.
        own = OwnExchange(exchange.caller, exchange.client)
        await self.learn(await read_list(functools.partial(connection.request, exchange=own), "tools"))
        self._on_outdated()
        return await connection.request(
            method, params, exchange, deadline, self.headers(method, params, tool)
        )

    def headers(self, method: str, params: Params, tool: Tool | None) -> dict[str, str]:
        name = params.get(NAMED_BY.get(method, ""))
        if name is None:
            return {}
        if not isinstance(name, str):
            name = read(name, str, "name")
        headers = {"Mcp-Name": encode_header(name)}
        mirrors = self._listed.get(name) if method in RUNS_TOOL else None
        if mirrors is None and tool and b"x-mcp-header" in tool.definition:
            mirrors = _mirrors_in(tool.definition)
        if mirrors:
            arguments = read(params.get("arguments"), Any, "arguments")
            for mirror in mirrors:
                if (value := mirror.value(arguments)) is not None:
                    headers[mirror.header] = encode_header(value)
        return headers
