"""What the pipeline's steps and backends work with."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.calls.record import Record
from dataplane.pipeline.large_arguments import LargeArguments
from dataplane.protocol.jsonrpc import Json
from dataplane.protocol.results import EMPTY, Result
from dataplane.routing.config import Config
from toolway.catalog import Tool
from toolway.numbers import decode


class Invocation(msgspec.Struct, eq=False):
    """One call of one tool. A client's request may lead to several, as `call_tool` does."""

    call: Call
    record: Record
    tool: Tool
    # The arguments as the caller sent them, unless a guard has `replaced` them.
    raw: Json | None
    # The client's request itself named the tool.
    direct: bool = False
    # A JMESPath expression for the part of the result to keep.
    select: str | None = None
    # The canonical arguments, which are sent in place of `raw`. None while no step has needed them.
    arguments: dict[str, Any] | None = None
    # Holds them in place of `arguments` where they are too large to decode on the event loop.
    large: LargeArguments | None = None
    # The session at an MCP backend that serves the call.
    handle: SessionHandle | None = None
    result: Result = EMPTY
    # Each is called when the invocation ends, whatever its outcome.
    cleanups: tuple[Callable[[], object], ...] = ()
    replaced: bool = False

    @property
    def has_mirrors(self) -> bool:
        """Whether the request's `Mcp-Param-*` headers are copies of these arguments."""
        return self.direct and self.call.modern and not self.replaced

    def decoded(self) -> dict[str, Any] | None:
        """The canonical arguments, however large. Decoding large ones holds up other calls."""
        if self.arguments is None and self.large:
            self.arguments = decode(self.large.json)
        return self.arguments


# A step that has nothing to wait for returns None, which spares the call a coroutine.
Step = Callable[[Invocation], Awaitable[None] | None]


class Backend(Protocol):
    """What runs a tool: a REST service, an MCP server, a built-in tool, or `connect`."""

    # False for a tool that only passes a call on, so that limits count the call once.
    counted: bool = True
    # False for a tool that keeps its results small by itself, or only passes a call on.
    budgeted: bool = True

    def locate(self, invocation: Invocation) -> Awaitable[None] | None:
        """Find the state that the call needs. Raises `Elsewhere` if another worker holds it."""
        return None

    async def call(self, invocation: Invocation) -> None:
        """Run the tool, and set `invocation.result`."""


class Route(msgspec.Struct, eq=False):
    """One tool under one config, and the steps that its calls pass."""

    tool: Tool
    config: Config
    backend: Backend
    # None for a built-in tool.
    mount: Mount | None
    steps: tuple[Step, ...] = ()


# Gives the step for a tool, or None if that tool has no need of it.
StepChooser = Callable[[Route], Step | None]
