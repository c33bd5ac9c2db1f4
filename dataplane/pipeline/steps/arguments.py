"""Checks a call's arguments and makes them canonical, unless they can go to an MCP server as they came."""

from collections.abc import Awaitable

from dataplane.errors import Refused
from dataplane.pipeline import offload
from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.pipeline.large_arguments import prepare
from dataplane.pipeline.steps import approval
from dataplane.protocol.envelope import check_mirrors


def choose(route: Route) -> Step | None:
    if route.mount is None:
        # A built-in tool reads its own arguments.
        return None
    tool, mount = route.tool, route.mount
    prepared = mount.prepared(tool)
    canonical, mirrors = prepared.arguments.canonical, prepared.mirrors
    may_stay_encoded = prepared.arguments.passes_raw and not (
        mirrors or tool.connects or approval.rules_for(route)
    )

    def check_arguments(invocation: Invocation) -> Awaitable[None] | None:
        call, raw = invocation.call, invocation.raw
        invocation.record.meant_for = mount
        if may_stay_encoded and not call.view.rights.needs_arguments(tool):
            invocation.record.arguments = raw
            return None
        if raw and offload.is_large(raw):
            return check_large(invocation, bytes(raw))
        arguments = invocation.arguments = canonical(raw)
        # The code that connects an account is a secret.
        if not tool.connects:
            invocation.record.arguments = arguments
        if mirrors and invocation.has_mirrors:
            check_mirrors(mirrors, arguments, call.request.headers)
        return None

    async def check_large(invocation: Invocation, raw: bytes) -> None:
        call = invocation.call
        has_mirrors = mirrors and invocation.has_mirrors
        headers = (
            {k: v for k, v in call.request.headers.items() if k.startswith(b"mcp-")} if has_mirrors else None
        )
        try:
            large = await offload.run(call.view.caller.subject, prepare, tool, raw, headers, size=len(raw))
        except offload.TooMuchWork as error:
            raise Refused(f"The arguments cannot be checked: {error}. Send fewer at a time.") from None
        invocation.large = large
        if call.request.hold:
            # Beside the request, the worker now holds the canonical arguments and what it will send.
            call.request.hold.resize(call.request.hold.size + 2 * len(large.json))
        if not tool.connects:
            invocation.record.arguments = large.json

    return check_arguments
